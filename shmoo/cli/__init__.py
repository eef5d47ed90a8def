"""The `shmoo` command."""

import io
import os
import signal
import sys

import typer

from shmoo.cli import explaining, measuring, reading
from shmoo.pool import StationLost, WorkerStartError

app = typer.Typer(
    help="Tune GPU reduction schedules, and compare the results with the heuristics.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(measuring.sweep, reading.compare, explaining.explain, measuring.bench, reading.shapes),
    *(reading.report, reading.export, reading.winners, measuring.rerun, reading.pack),
):
    app.command(short_help=command.__doc__)(command)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # A script's background jobs start with SIGINT ignored, yet `kill -INT` should stop a sweep.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        try:
            app(prog_name="shmoo")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # such as `shmoo export | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (ValueError, OSError, WorkerStartError, StationLost) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
