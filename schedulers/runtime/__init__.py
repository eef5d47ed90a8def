"""From generated source to a launch."""
