"""Decide how a reduction runs."""
