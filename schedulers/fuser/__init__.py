"""The fuser behind `torch.compile(model, backend="schedulers")`."""

from schedulers.fuser.hooks import PreGradPass, backend
from schedulers.fuser.reporting import Decision, Report, report

__all__ = ["Decision", "PreGradPass", "Report", "backend", "report"]
