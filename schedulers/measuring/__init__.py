"""Checking and timing kernels, for max-autotune and for sweeps alike."""
