"""What a stage is given: one graph, the settings, and a place for what it decides."""

from dataclasses import dataclass, field

from torch.fx import Graph, Node

from schedulers.fuser.reporting.decisions import Finding
from schedulers.fuser.settings import Settings


@dataclass
class Visit:
    graph: Graph
    settings: Settings
    reductions: list[Node] = field(default_factory=list)
    """After autograd, those that the graph came with and that a region could hold."""
    findings: dict[str, Finding] = field(default_factory=dict)
    """What became of each, by its node's name."""
