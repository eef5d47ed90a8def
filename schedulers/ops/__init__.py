"""Argument checks, output tensors and autograd around each fusion."""
