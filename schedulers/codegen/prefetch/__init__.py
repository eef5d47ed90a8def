"""The ways to fetch tiles ahead of their use."""
