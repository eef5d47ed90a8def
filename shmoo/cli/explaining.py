"""The command that shows a pick and its reasons."""

import re
from typing import Annotated

from typer import Argument, Option

import heuristics
from heuristics.device import BUILT_IN, MAX_ACCESS_BYTES
from heuristics.problem.named_ops import CHANNEL_NORMS, NAMES
from schedulers.planning.source import named_program
from shmoo.cli import options


def explain(
    op: Annotated[str, Argument(help=", ".join(NAMES))] = "batch_norm",
    shape: Annotated[str, Argument(help="Extents, with commas or x between them.")] = "256,72,28,28",
    dtype: Annotated[str, Option(help="float16, bfloat16, float32 or float64.")] = "float16",
    dims: Annotated[
        str | None, Option(help="The reduced axes, such as 0,2; by default the op's own.")
    ] = None,
    layout: Annotated[
        str | None, Option(help="contiguous, or channels_last: the default for images.")
    ] = None,
    strides: Annotated[str | None, Option(help="In elements, instead of a layout.")] = None,
    groups: Annotated[int | None, Option(help="For group norm.")] = None,
    alignment: Annotated[int, Option(help="Of the input's address, in bytes.")] = MAX_ACCESS_BYTES,
    device: Annotated[
        str, Option(help=f"{', '.join(BUILT_IN)}, a profile's file, or live for this machine's GPU.")
    ] = "h100",
    pin: Annotated[
        list[str] | None, Option(metavar="FIELD=VALUE", help="Fix a field. May be repeated.")
    ] = None,
    source: Annotated[bool, Option("--source", help="Also print the generated Triton.")] = False,
) -> None:
    """Show what the heuristic picks for a problem, and why."""
    if layout is None and strides is None and op.startswith(CHANNEL_NORMS):
        layout = "channels_last"
    problem = heuristics.Problem.of(
        op,
        _numbers("the shape", shape),
        dtype,
        dims=None if dims is None else _numbers("--dims", dims),
        layout=layout,
        strides=None if strides is None else _numbers("--strides", strides),
        alignment=alignment,
        groups=groups,
    )
    card = options.device_named(device)
    explanation = heuristics.explain(problem, card, **dict(map(_pin, pin or ())))
    print(explanation)
    program = named_program(problem, card, explanation.params)
    print(f"Its workspace is {program.workspace_bytes:,} bytes.")
    if source:
        print(f"\n{program.source}", end="")


def _numbers(name: str, text: str) -> list[int]:
    try:
        return [int(word) for word in re.split(r"\s*[,x×\s]\s*", text.strip("()[], "))]
    except ValueError:
        raise ValueError(f"{name} must be whole numbers with commas between them, not {text!r}") from None


def _pin(text: str) -> tuple[str, int]:
    name, _, value = (part.strip() for part in text.partition("="))
    if value.lower() in ("true", "false"):
        return name, value.lower() == "true"
    if not value.isdecimal():
        raise ValueError(f"a pin looks like grid_splits=8 or flip_grid=true, not {text!r}")
    return name, int(value)
