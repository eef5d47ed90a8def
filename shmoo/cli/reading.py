"""The commands that list sizes or read results."""

import csv
import io
import sys
from pathlib import Path
from typing import Annotated, TextIO

import typer

import shmoo
from shmoo.cli import options, tables
from shmoo.results.locating import locate
from shmoo.sizes.labels import text_cell
from shmoo.terminal import unguarded

Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE")]


def shapes(
    suite: options.Suite = None,
    file: options.ShapesFile = None,
    model: options.Model = None,
    batch: options.Batch = None,
    image_size: options.ImageSize = None,
) -> None:
    """Print sizes as CSV. By default all TIMM sizes."""
    sizes = shmoo.shapes(suite=suite, file=file, model=model, batch=batch, image_size=image_size)
    writer = csv.writer(_csv_output())
    columns = None if any(size.dtype for size in sizes) else 5 if all(size.is_usual for size in sizes) else 9
    writer.writerow(["N", "C", "H", "W", "label", "op", "layout", "dims", "groups", "input_dtype"][:columns])
    for size in sizes:
        details = [size.op, size.layout, " ".join(map(str, size.dims or ())), size.groups, size.dtype]
        writer.writerow([*size.shape, text_cell(size.label), *details][:columns])


def export(db: options.Source = None) -> None:
    """Print a row for each measurement as CSV. Works during a sweep."""
    shmoo.export(_announced(db), _csv_output())


def compare(db: options.Source = None, as_json: options.Json = False) -> None:
    """Compare the heuristic with the best schedule, the peers and the limit."""
    description, comparisons = locate(db).description, shmoo.compare(_announced(db))
    if as_json:
        tables.print_json(comparisons, description)
    else:
        tables.print_comparisons(comparisons)


def report(
    output: Output,
    db: options.Source = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="DB", help="An earlier sweep: also show what changed since.")
    ] = None,
) -> None:
    """Write figures, plots, the worst sizes and failures as one page, FILE.html."""
    _announced(db)
    shmoo.save_report(db, output, baseline=baseline)
    print(f"Wrote {output}")


def winners(output: Output, db: options.Source = None) -> None:
    """Save each problem's best schedule, for schedulers.load_winners."""
    print(f"Saved {shmoo.save_winners(_announced(db), output)} winners to {output}")


def pack(output: Output, db: options.Source = None) -> None:
    """Write a compressed, read-only copy of a database, as FILE.xz."""
    shmoo.pack(_announced(db), output)


def _announced(db: Path | None) -> Path:
    source = locate(db)
    if source.path != db:
        print(f"Reading {source.description}", file=sys.stderr)
    return source.path


def _csv_output() -> TextIO:
    """UTF-8 in any locale, so that labels survive. Only a terminal gets control codes as escapes."""
    stream = unguarded(sys.stdout)
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    return sys.stdout if stream.isatty() else stream
