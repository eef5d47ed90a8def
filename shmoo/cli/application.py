"""The commands as one application, and how its errors end the process."""

import io
import os
import signal
import sys
from collections.abc import Collection
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from shmoo.pool.interface import MachineFault, StationLost, WorkerStartError
from shmoo.terminal import guarded_streams, harmless

# The module that has each command, and its line in `shmoo --help`.
COMMANDS = {
    "sweep": ("measuring", "Tune sizes, and store every measurement."),
    "compare": ("reading", "Set the heuristic against the best schedule and the peers."),
    "report": ("reading", "Write figures and plots as one HTML page."),
    "explain": ("explaining", "Show a pick and its reasons."),
    "bench": ("measuring", "Time kernels, or a training step, against the peers."),
    "zoo": ("zoo", "Try the backend on a slice of every public architecture."),
    "calibrate": ("measuring", "Fit the cost model to this card, for the ops to use."),
    "shapes": ("reading", "List sizes as CSV."),
    "export": ("reading", "List measurements as CSV."),
    "winners": ("reading", "Save the best schedules for the ops to use."),
    "rerun": ("measuring", "Measure one stored row again."),
    "pack": ("reading", "Compress a database."),
}


class _Guarded(TyperGroup):
    """Names, labels and messages come from files and cards, and stay text in whatever a command prints."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        with guarded_streams():
            return super().main(*arguments, **options)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(import_module("schedulers").__version__)
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Declares the options that come before a command."""


def application(arguments: Collection[str]) -> typer.Typer:
    """Only the command that `arguments` name is imported, so that help answers at once."""
    app = typer.Typer(
        cls=_Guarded,
        help="Tune GPU reduction schedules, and compare the results with the heuristics.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for name, (module, summary) in COMMANDS.items():
        command = getattr(import_module(f"shmoo.cli.{module}"), name) if name in arguments else lambda: None
        app.command(name, short_help=summary)(command)
    return app


def run(app: typer.Typer) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        try:
            app(prog_name="shmoo")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # such as `shmoo export | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (ValueError, OSError, WorkerStartError, StationLost, MachineFault) as error:
        print(harmless(f"Error: {error}"), file=sys.stderr)
        sys.exit(1)
