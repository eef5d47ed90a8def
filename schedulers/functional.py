"""Ops with torch's names and signatures. `params=` replaces the heuristic's pick."""

from schedulers.ops.batch_norm import batch_norm
from schedulers.ops.reductions import sum, var_mean

__all__ = ["batch_norm", "sum", "var_mean"]
