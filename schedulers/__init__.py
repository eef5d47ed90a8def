"""Run reductions."""
