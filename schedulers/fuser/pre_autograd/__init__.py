"""Before autograd: spell a few ops another way, so that less is saved for backward, or less is copied."""
