"""Measure: sweeps, the results store and the command line."""
