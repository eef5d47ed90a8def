"""What the report says. `page.html` lays it out."""

from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd

from shmoo import plots
from shmoo.plots.style import microseconds
from shmoo.report.pictures import family_pictures, picture
from shmoo.results.cards import card_names
from shmoo.results.comparison import ProblemResult, comparisons, summary
from shmoo.results.recorded import Recorded, recorded, results_of
from shmoo.results.row import INTERPRETER, Environment, short_name
from shmoo.workload import DIRECTIONS

MOST_WORST = 10
MOST_FAILURES = 100
MOST_MESSAGE = 2000  # characters: a compiler's error can run to megabytes


def render(frame: pd.DataFrame, source: str, baseline: pd.DataFrame | None) -> str:
    engine = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    engine.filters |= {
        "ratio": lambda value: "–" if value is None else f"{value:.2f}×",
        "us": microseconds,
        "short_name": short_name,
    }
    environments = recorded(frame)
    names, changes = card_names(environments), None
    if baseline is not None:
        caption = "The latest card and versions of each database. Times from separate runs carry their noise."
        changes = picture(plots.changes(baseline, frame), caption)
    page = engine.from_string(files("shmoo.report").joinpath("page.html").read_text("utf-8")).render(
        source=source,
        changes=changes,
        cards=[
            _card(frame, where, problems) | {"name": names[where]} for where, problems in environments.items()
        ],
        most_failures=MOST_FAILURES,
        most_message=MOST_MESSAGE,
    )
    return page.encode(errors="backslashreplace").decode()  # a path need not be UTF-8


def _card(whole: pd.DataFrame, environment: Environment, problems: list[Recorded]) -> dict[str, Any]:
    frame = whole[whole["id"].isin([row.id for problem in problems for row in problem.rows])]
    families: dict[str, list[Recorded]] = {}
    for problem in problems:
        families.setdefault(problem.workload.family, []).append(problem)
    (comparison,) = comparisons((row for problem in problems for row in problem.rows), [])
    failures = [(problem, row) for problem in problems for row in problem.failures.values()]
    return {
        "environment": environment,
        "interpreted": environment.card == INTERPRETER,
        "days": sorted({row.measured_at[:10] for problem in problems for row in problem.rows}),
        "problems": len(problems),
        "tally": comparison.tally,
        "commands": dict(zip(frame["id"], frame["rerun"], strict=True)),
        "headlines": [line for name, family in families.items() for line in _headlines(name, family)],
        "behind_best": _worst(problems, lambda result: {result.best: result.best_us}),
        "behind_peers": _worst(problems, lambda result: result.peers_us),
        "failures": sorted(failures, key=lambda failure: not failure[1].is_pick),
        "pictures": {
            name: family_pictures(frame[frame["family"] == name], any(p.contested for p in family))
            for name, family in families.items()
            if results_of(family)
        },
    }


def _headlines(family: str, problems: list[Recorded]) -> list[dict[str, Any]]:
    lines = []
    for direction in DIRECTIONS:
        chosen = [problem for problem in problems if problem.workload.direction == direction]
        if results := results_of(chosen):
            lines.append({"family": family, "direction": direction, **summary(results)})
    return lines


def _worst(
    problems: list[Recorded], rivals: Callable[[ProblemResult], Mapping[Any, float]]
) -> list[dict[str, Any]]:
    """Where the pick is furthest behind the fastest of its rivals."""
    found: list[dict[str, Any]] = []
    for problem in problems:
        result = problem.result
        if result and result.pick and result.heuristic_us and (times := rivals(result)):
            rival = min(times, key=times.__getitem__)
            if (loss := result.heuristic_us / times[rival]) > 1:
                ids = {row.contender: row.id for row in problem.rows}
                rows = {"pick": ids[result.pick], rival if isinstance(rival, str) else "best": ids[rival]}
                found.append(
                    {"name": problem.name, "result": result, "loss": loss, "time": times[rival], "rows": rows}
                )
    return sorted(found, key=lambda entry: -entry["loss"])[:MOST_WORST]
