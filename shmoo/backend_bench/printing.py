"""Print each result as soon as it is known, so that a run that is cut short loses none."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from textwrap import indent
from typing import Any, Generic

from shmoo.backend_bench.runner import Found
from shmoo.backend_bench.sides import FUSED, STOCK
from shmoo.terminal import table_text

SHOWN_KERNELS = 15
KERNEL_NAME_CHARACTERS = 90


@dataclass(frozen=True)
class Output(Generic[Found]):
    """What a benchmark prints."""

    json_key: str
    summary: Callable[[Sequence[Found]], Mapping[str, Any]]
    summary_text: Callable[[Sequence[Found]], str]
    text: Callable[[Found], str] | None = None
    heading: str = ""


def say(text: str) -> None:
    """For progress."""
    print(text, file=sys.stderr, flush=True)


def print_results(results: Iterable[Found], output: Output[Found], as_json: bool) -> None:
    """Exits with 1 if the backend is to blame for any.

    With `as_json`, the text goes to standard error. Standard output gets one JSON object, which has the
    results, one a line, and then the summary.
    """
    done: list[Found] = []
    stream, opening = sys.stderr if as_json else sys.stdout, f'{{"{output.json_key}": [\n'

    def conclude() -> None:
        if as_json:
            closing = "], " + json_line(output.summary(done)).removeprefix("{")
            print(closing if done else opening + closing, flush=True)
        print(output.summary_text(done), file=stream, flush=True)

    try:
        for result in results:
            if as_json:
                print(("," if done else opening) + json_line(result.to_dict()), flush=True)
            if output.heading and not done:
                print(output.heading, file=stream)
            done.append(result)
            if output.text:
                print(output.text(result), file=stream, flush=True)
    except BaseException:
        if done:
            conclude()
        raise
    conclude()
    if any(result.is_our_fault for result in done):
        sys.exit(1)


def json_line(value: Any) -> str:
    """A number that is not finite becomes null, since JSON has no such numbers."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


def figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def kernel_lines(stock: Mapping[str, float], fused: Mapping[str, float], unit: str) -> list[str]:
    rows = [
        (side, f"{time:.3f} {unit}", kernel[:KERNEL_NAME_CHARACTERS])
        for side, times in ((STOCK, stock), (FUSED, fused))
        for kernel, time in islice(times.items(), SHOWN_KERNELS)
    ]
    return indent(table_text(rows, words=(0, 2)), "  ").splitlines()
