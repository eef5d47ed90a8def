"""Fit the cost model's constants to a card."""
