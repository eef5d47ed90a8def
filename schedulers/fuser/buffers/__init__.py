"""Changes that lower peak memory."""
