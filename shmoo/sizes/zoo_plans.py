"""The plans that `shmoo zoo --card NAME --output FILE` traced, read from that file."""

import json
from pathlib import Path
from typing import Any

from heuristics import Device
from schedulers import Plan
from schedulers.planning.plans import plan_for
from schedulers.planning.subject import Subject
from shmoo.terminal import log

KIND = "shmoo zoo"
# As for `schedulers.plan` with no GPU. A sweep picks again, for the card that it runs on.
CARD = "h100"
_WRITE_ONE = "write one with `shmoo zoo --card NAME --output FILE.jsonl`"


def read_zoo_plans(path: Path) -> list[Plan]:
    """Each distinct plan once. The file is only read, so the zoo may still be adding to it."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        if not _is_heading(next(lines, (0, ""))[1]):
            raise ValueError(f"{path} was not written by {KIND}: {_WRITE_ONE}")
        plans: dict[str, Plan] = {}
        for number, line in lines:
            try:
                for data in _subjects(json.loads(line)):
                    if (key := json.dumps(data)) not in plans:
                        plans[key] = plan_for(Subject.from_data(data), Device.named(CARD), None, {})
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                if line.endswith("\n") or not isinstance(error, json.JSONDecodeError):
                    raise ValueError(
                        f"line {number} of {path} is damaged ({error!r}): delete that line"
                    ) from None
                log.warning("%s: line %d is unfinished, and is left out", path, number)
    if not plans:
        raise ValueError(f"{path} holds no plans, which only a run for a named card keeps: {_WRITE_ONE}")
    return list(plans.values())


def _is_heading(line: str) -> bool:
    try:
        return bool(json.loads(line)["kind"] == KIND)
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


def _subjects(result: Any) -> list[Any]:
    return [plan["subject"] for plan in result["plans"] if plan.get("subject")]
