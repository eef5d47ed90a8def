"""The version of both distributions. It is here, since the heuristics can be installed alone."""

__version__ = "0.2.0"
