"""The `shmoo` command."""

import io
import os
import signal
import sys
from collections.abc import Collection
from importlib import import_module

import typer

from shmoo.pool import StationLost, WorkerStartError

# The module that has each command, and its line in `shmoo --help`.
_COMMANDS = {
    "sweep": ("measuring", "Tune sizes, and store every measurement."),
    "compare": ("reading", "Set the heuristic against the best schedule and the peers."),
    "report": ("reading", "Write figures and plots as one HTML page."),
    "explain": ("explaining", "Show a pick and its reasons."),
    "bench": ("measuring", "Time kernels, or a training step, against the peers."),
    "calibrate": ("measuring", "Fit the cost model to this card, for the ops to use."),
    "shapes": ("reading", "List sizes as CSV."),
    "export": ("reading", "List measurements as CSV."),
    "winners": ("reading", "Save the best schedules for the ops to use."),
    "rerun": ("measuring", "Measure one stored row again."),
    "pack": ("reading", "Compress a database."),
}


def _application(arguments: Collection[str]) -> typer.Typer:
    """Only the command that `arguments` name is imported, so that help answers at once."""
    app = typer.Typer(
        help="Tune GPU reduction schedules, and compare the results with the heuristics.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name, (module, summary) in _COMMANDS.items():
        command = getattr(import_module(f"shmoo.cli.{module}"), name) if name in arguments else lambda: None
        app.command(name, short_help=summary)(command)
    return app


def __getattr__(name: str) -> typer.Typer:
    """`app` has every command, for running them in this process."""
    if name == "app":
        return _application(_COMMANDS)
    raise AttributeError(f"module 'shmoo.cli' has no attribute {name!r}")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # A script's background jobs start with SIGINT ignored, yet `kill -INT` should stop a sweep.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        try:
            _application(sys.argv[1:])(prog_name="shmoo")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # such as `shmoo export | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (ValueError, OSError, WorkerStartError, StationLost) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
