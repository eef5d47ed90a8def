"""The fuser behind `torch.compile(model, backend="schedulers")`. `pipeline.py` lists what it does."""

from schedulers.fuser.hooks import PreGradPass, backend
from schedulers.fuser.reporting.decisions import Change, Decision, Report, report

__all__ = ["Change", "Decision", "PreGradPass", "Report", "backend", "report"]
