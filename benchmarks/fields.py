"""What flipping, re-entrancy and each vector width are worth in a sweep's searches. Needs no GPU.

python benchmarks/fields.py [DB ...]    # by default both recordings
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import shmoo
from heuristics import Problem
from heuristics.model.geometry import Geometry
from shmoo.results.cards import device_of
from shmoo.results.comparison import MB
from shmoo.results.recorded import Recorded, Times, recorded
from shmoo.terminal import table_text

WAVE_BYTES = 40 * MB
SIZES = ((1 * MB, "0-1 MB"), (4 * MB, "1-4 MB"), (24 * MB, "4-24 MB"), (float("inf"), "over 24 MB"))

Ratios = Iterator[tuple[str, float]]


def flipping(problem: Problem, times: Times, sms: int) -> Ratios:
    for params, time in times.items():
        unflipped = times.get(replace(params, flip_grid=False))
        if not (params.flip_grid and params.grid_splits > 1 and unflipped):
            continue
        if params.cooperative and params.entrances > 1:
            kind = "waves"
        elif params.cooperative and Geometry(problem, params).blocks > sms:
            kind = f"several blocks an SM that wait, {'inner' if problem.fastest_dim else 'outer'}"
        else:
            kind = "one block an SM, and plain reductions"
        yield f"flipped over unflipped: {kind}", time / unflipped


def ratios(one: Recorded) -> Ratios:
    problem, family, times = one.workload.problem(), one.workload.family, one.rounds.get(None, {})
    if len(times) < 2:
        return
    yield from flipping(problem, times, device_of(one.environment.card).sm_count)
    looped, others = ([t for p, t in times.items() if (p.entrances > 1) == kind] for kind in (True, False))
    if looped and others:
        size = "under 40 MB" if problem.input_bytes < WAVE_BYTES else "larger"
        yield f"re-entrant over the rest: {family}, {size}", min(looped) / min(others)
    size = next(name for bound, name in SIZES if problem.input_bytes < bound)
    for vector in {params.vectorize_factor for params in times}:
        best = min(time for params, time in times.items() if params.vectorize_factor == vector)
        yield (
            f"vector over the best: {family}, {size}, {vector * problem.itemsize:2} bytes",
            best / min(times.values()),
        )


def show(db: str) -> None:
    for environment, problems in recorded(shmoo.load(db)).items():
        found = defaultdict(list)
        for name, ratio in (entry for one in problems for entry in ratios(one)):
            found[name].append(ratio)
        rows = [
            (name, *(f"{of(each):.2f}" for of in (statistics.geometric_mean, min, max)), str(len(each)))
            for name, each in sorted(found.items())
        ]
        print(environment, table_text(rows, ("", "geometric mean", "least", "most", "n")), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("databases", nargs="*", default=["h100", "h200"])
    for db in parser.parse_args().databases:
        show(db)
