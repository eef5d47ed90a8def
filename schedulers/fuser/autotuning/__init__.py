"""What `mode="max-autotune"` does for a region: it times a few candidates, and remembers the winner."""
