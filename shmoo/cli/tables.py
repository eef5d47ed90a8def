"""Comparisons, as tables or JSON on standard output."""

import json
from collections.abc import Iterable, Sequence

from shmoo.results.comparison import BEHIND_SHARE, BEHIND_US, SIZE_CLASSES, Comparison, ProblemResult, summary
from shmoo.results.row import INTERPRETER, PEERS, abbreviation
from shmoo.terminal import table_text
from shmoo.tuning.outcome import SweepResult
from shmoo.workload import DIRECTIONS

MOST_NAMED = 5
PEER_TITLES = dict(zip(PEERS, ("cuDNN", "ATen", "compile", "Liger"), strict=True))


def print_json(comparisons: Sequence[Comparison], source: str) -> None:
    """The latest comparison at the top level. Cards and versions never mix, so the rest are listed apart."""
    latest, *others = [comparison.to_dict() for comparison in comparisons] or [summary([])]
    print(json.dumps({"source": source, **latest, "others": others}, indent=1))


def print_sweep(result: SweepResult, by_size: bool = True) -> None:
    print_comparisons(result.comparisons, by_size)
    print(f"\nStored {result.new_rows} new rows in {result.db}, in {result.seconds:.0f} s.")
    if result.skipped:
        print(f"Skipped {_named(list(result.skipped))}.")
    if result.unfinished:
        print(f"Not finished: {_named(result.unfinished)}. A sweep resumes when it is run again.")


def print_comparisons(comparisons: Sequence[Comparison], by_size: bool = True) -> None:
    if not comparisons:
        print("There are no measurements.")
    for comparison in comparisons:
        print(f"\n{comparison.environment}: {comparison.tally}")
        if comparison.environment.card == INTERPRETER:
            print("No GPU: these results were checked in Triton's interpreter, and nothing was timed.")
        for name, family in comparison.by_family().items():
            if by_size:
                _print_sizes(name, family)
            headers = ("", "problems", "regret", "worst", "peer/heuristic", "peer/best", "best/limit")
            title = f"Geometric means for {name}. Regret is the heuristic's time over the best."
            _table(title, headers, _summary_rows(family))
        if len(comparison.by_family()) > 1:
            _print_whole(comparison.problems)


def _print_whole(results: Sequence[ProblemResult]) -> None:
    means = summary(results)
    regret, worst = (_figure(means[name], digits=3) for name in ("geomean_regret", "max_regret"))
    print(
        f"\nOver all {len(results)} problems, regret is {regret} as a geometric mean, and {worst} at worst."
    )
    if beside_peers := [result for result in results if result.peers_us and result.heuristic_us]:
        behind = [str(result.workload) for result in beside_peers if result.is_behind_a_peer]
        print(
            f"Of {len(beside_peers)} picks, {len(behind)} trail the best peer by over "
            f"{BEHIND_SHARE:.0%} and {BEHIND_US} us{': ' * bool(behind)}{_named(behind)}."
        )
        speedup = _figure(means["geomean_heuristic_speedup"])
        over_limit = _figure(means["geomean_heuristic_over_limit"])
        print(f"As geometric means, peer/heuristic is {speedup} and heuristic/limit is {over_limit}.")


def _print_sizes(name: str, family: Comparison) -> None:
    peers = [peer for peer in PEERS if any(peer in result.peers_us for result in family.problems)]
    figures = ("heuristic", "best", "regret", *(PEER_TITLES[peer] for peer in peers), "limit")
    for direction in DIRECTIONS:
        if results := family.select(direction):
            headers = ("NxCxHxW", *figures, "heuristic > best, where they differ")
            rows = (_size_row(result, peers) for result in results)
            _table(f"{name}, {direction}, in microseconds", headers, rows, text=True)


def _table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]], text: bool = False) -> None:
    """With `text`, the last column holds words."""
    words = (0, len(headers) - 1) if text else (0,)
    print(f"\n{title}", table_text(rows, headers, words=words), sep="\n")


def _size_row(result: ProblemResult, peers: Sequence[str]) -> list[str]:
    name = str(result.workload)
    if result.sizes:
        first, *others = result.sizes
        dtype = first.dtype and result.workload.dtype
        name = " ".join(filter(None, (str(first), dtype, first.label, f"+{len(others)}" if others else "")))
    figures = (
        result.heuristic_us,
        result.best_us,
        result.regret,
        *map(result.peers_us.get, peers),
        result.limit_us,
    )
    changes = (f"{abbreviation(field)} {a:d}>{b:d}" for field, (a, b) in result.differences.items())
    return [name, *map(_figure, figures), ", ".join(changes)]


def _summary_rows(comparison: Comparison) -> Iterable[list[str]]:
    groups = {}
    for direction in DIRECTIONS:
        groups[direction] = comparison.select(direction)
        groups |= {f"  {direction}, {name}": comparison.select(direction, name) for name, _ in SIZE_CLASSES}
    names = ("heuristic_speedup", "best_speedup", "best_over_limit")
    for title, results in (groups | {"overall": comparison.problems}).items():
        if results:
            means = summary(results)
            figures = (means["geomean_regret"], means["max_regret"], *(means[f"geomean_{n}"] for n in names))
            yield [title.rpartition(",")[2], str(len(results)), *map(_figure, figures)]


def _figure(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits if value < 100 else 0}f}"


def _named(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
