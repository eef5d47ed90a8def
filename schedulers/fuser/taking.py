"""The two stages that put our kernels into a graph. Each decides everything first, and then edits."""

from torch.fx import Node

from schedulers.fuser.lower.replacement import Editor
from schedulers.fuser.partition.choosing import Partition, choose_last_passes, choose_regions
from schedulers.fuser.visit import Visit


def take_regions(visit: Visit) -> list[Node]:
    partition = choose_regions(visit.graph, visit.settings)
    visit.findings |= partition.findings
    return _make(partition, visit)


def take_last_passes(visit: Visit) -> list[Node]:
    return _make(choose_last_passes(visit.graph, visit.settings), visit)


def _make(partition: Partition, visit: Visit) -> list[Node]:
    editor = Editor(visit.graph, visit.settings)
    make = visit.settings.make_region or Editor.make
    return [make(editor, replacement) for replacement in partition.replacements]
