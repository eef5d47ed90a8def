"""Print each result as soon as it is known, so that a run that is cut short loses none."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from statistics import geometric_mean
from typing import Any, Protocol, TypeVar

SHOWN_KERNELS = 15
KERNEL_NAME_CHARACTERS = 90


class Result(Protocol):
    failure: str | None

    def to_dict(self) -> dict[str, Any]: ...


Entry = TypeVar("Entry", bound=Result)


def print_results(
    results: Iterable[Entry],
    text: Callable[[Entry], str],
    summary_text: Callable[[Sequence[Entry]], str],
    summary: Callable[[Sequence[Entry]], Mapping[str, Any]],
    json_key: str | None,
) -> bool:
    """Returns whether none failed.

    With `json_key`, the text goes to standard error. Standard output gets one JSON object, which has the
    results under that key, one a line, and then the summary.
    """
    done: list[Entry] = []
    stream = sys.stderr if json_key else sys.stdout
    try:
        for result in results:
            if json_key:
                opening = "," if done else f'{{"{json_key}": [\n'
                print(opening + json_line(result.to_dict()), flush=True)
            done.append(result)
            print(text(result), file=stream, flush=True)
    finally:
        if done and json_key:
            print("], " + json_line(summary(done)).removeprefix("{"), flush=True)
        if done:
            print(summary_text(done), file=stream, flush=True)
    return not any(result.failure for result in done)


def json_line(value: Any) -> str:
    """A number that is not finite becomes null, since JSON has no such numbers."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


def figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def geomean(speedups: Iterable[float | None]) -> float | None:
    """Over the entries that were timed."""
    timed = [speedup for speedup in speedups if speedup]
    return geometric_mean(timed) if timed else None


def kernel_lines(side: str, times: Mapping[str, float], unit: str) -> list[str]:
    return [
        f"  {side} {time:9.3f} {unit}  {kernel[:KERNEL_NAME_CHARACTERS]}"
        for kernel, time in islice(times.items(), SHOWN_KERNELS)
    ]
