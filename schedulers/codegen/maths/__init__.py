"""A fusion's own arithmetic as source, which is the same under every schedule."""
