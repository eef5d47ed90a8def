"""What the backend did, as users see it."""
