"""Checks each region of a user's model, in a real step, against the ops that it replaced."""
