"""The command that tries the backend on public architectures."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from heuristics import Device
from shmoo.backend_bench.journal import open_journal
from shmoo.backend_bench.printing import json_line, print_results, say
from shmoo.backend_bench.zoo import printing, results
from shmoo.backend_bench.zoo.benchmark import DEFAULT_TIMEOUT_SECONDS, Selection, open_zoo
from shmoo.backend_bench.zoo.drawing import CHOICES, LIBRARIES, Draw
from shmoo.backend_bench.zoo.entry import Method
from shmoo.backend_bench.zoo.results import SliceResult
from shmoo.cli import options
from shmoo.pool import Launcher
from shmoo.pool.devices import discover_devices
from shmoo.sizes.selection import listed
from shmoo.terminal import table_text

DEFAULT_CARD = "h100"


def _drawn(name: str) -> Any:
    return Option(metavar="|".join(dict.fromkeys(CHOICES[name])), help="By default the seed draws it.")


def zoo(
    seed: Annotated[int, Option(help="Draws the sample, and each slice's model, sizes and settings.")] = 0,
    sample: Annotated[int | None, Option(metavar="N", help="Only so many families.")] = None,
    only: Annotated[str | None, Option(metavar="NAME", help="Such as timm/resnet,qwen3.")] = None,
    library: Annotated[str | None, Option(metavar="NAME", help=f"Of {', '.join(LIBRARIES)}.")] = None,
    part: Annotated[
        str,
        Option(
            metavar="I/N",
            help="One machine's share of the run. To see all shares as one, join their output files "
            "with only the first one's heading line, and resume from that.",
        ),
    ] = "1/1",
    card: Annotated[
        str | None,
        Option(metavar="NAME|FILE", help="Run nothing, and compile for this card. With no GPU, h100."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Keep each result here, and resume from it."),
    ] = None,
    retry: Annotated[bool, Option("--retry", help="Also run the stored slices that were not ok.")] = False,
    only_list: Annotated[bool, Option("--list", help="Only list the families and their draws.")] = False,
    only_cut: Annotated[
        bool, Option("--no-compile", help="Only find each slice's blocks and sizes.")
    ] = False,
    as_json: options.Json = False,
    force: options.Force = False,
    budget: options.Budget = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="After this long, one step of a slice counts as hung.")
    ] = DEFAULT_TIMEOUT_SECONDS,
    workers: Annotated[
        int | None, Option(help="Slices at once; by default one for each core, and at most 16 on a GPU.")
    ] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="With --only: which of the family.")] = None,
    block: Annotated[str | None, Option(metavar="PATH", help="With --only: where the slice starts.")] = None,
    batch: Annotated[int | None, Option(help="By default the seed draws it.")] = None,
    length: Annotated[
        int | None, Option(help="A language model's tokens; by default the seed draws it.")
    ] = None,
    layout: Annotated[str | None, _drawn("layout")] = None,
    precision: Annotated[str | None, _drawn("precision")] = None,
    mode: Annotated[str | None, _drawn("mode")] = None,
    shapes: Annotated[str | None, _drawn("shapes")] = None,
) -> None:
    """Compile a slice of each family in timm, transformers and diffusers. On a GPU, compare it with stock.

    Exits with 1 if a slice fails that stock torch.compile can run, or has over twice stock's error.
    """
    given = {"model": model, "block": block, "batch": batch, "length": length, "layout": layout}
    given |= {"precision": precision, "mode": mode, "shapes": shapes}
    fixed = {name: value for name, value in given.items() if value is not None}
    libraries, names = ([] if text is None else listed(text) for text in (library, only))
    selection = Selection(seed, libraries, names, sample, part, fixed)
    if retry and output is None:
        raise ValueError("--retry needs the --output of an earlier run")
    only_cut = only_cut or only_list
    method = Method(None if only_cut else _card(card), force=force, only_cut=only_cut)
    with ExitStack() as stack:
        stored: dict[str, SliceResult] = {}
        journal = None
        if output is not None and not only_list:
            target = "none" if only_cut else method.card.name if method.card else "this machine's"
            settings = {"seed": seed, "card": target, "force": force} | fixed
            journal = stack.enter_context(open_journal(output, "shmoo zoo", settings, SliceResult.from_dict))
            stored = {result.name: result for result in journal.stored}
        slices = stack.enter_context(open_zoo(method, say, workers, budget, timeout))
        draws = slices.draws(selection)
        if only_list:
            _print_draws(draws, as_json)
            return
        done = {d.name: stored[d.name] for d in draws if d.name in stored}
        done = {name: result for name, result in done.items() if result.status == results.OK or not retry}
        say(f"{len(draws)} slices" + (f", of which {len(done)} are in {output}" if done else ""))

        def found() -> Iterator[SliceResult]:
            yield from done.values()
            rest = [draw for draw in draws if draw.name not in done]
            for count, result in enumerate(slices.run(rest), len(done) + 1):
                if journal:
                    journal.add(result.to_dict())
                say(f"{count}/{len(draws)} {printing.slice_text(result)}")
                yield result

        print_results(found(), printing.output(len(draws)), as_json)


def _card(name: str | None) -> Device | None:
    """None stands for this machine's GPU."""
    if name is not None:
        return options.device_named(name)
    with closing(Launcher()) as launcher:
        if discover_devices(launcher):
            return None
    say(f"No GPU is visible, so slices are compiled for an {DEFAULT_CARD}, and not run.")
    return Device.named(DEFAULT_CARD)


def _print_draws(draws: list[Draw], as_json: bool) -> None:
    draws = sorted(draws, key=lambda draw: draw.name)
    if as_json:
        print(json_line({"draws": list(map(asdict, draws))}))
    else:
        print(table_text([(draw.name, printing.settings_text(draw)) for draw in draws], words=(0, 1)))
