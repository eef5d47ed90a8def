"""How fast `shmoo --help` answers, and how `shmoo compare` grows with the database. Needs no GPU.

python benchmarks/commands.py
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import shmoo
from shmoo.results.store import Contents, Store, read

SCALE = 10
# Added to N, so that each copy has problems of its own and no cache makes it cheap.
BATCH_STEP = 3


def enlarged(recording: Contents, copies: int, path: Path) -> Path:
    """Copies of every row with other batch sizes. Their times mean nothing, and the file is thrown away."""
    with closing(Store(path)) as store:
        for copy in range(copies):
            step = copy * BATCH_STEP
            store.add_sizes(replace(size, n=size.n + step) for size in recording.sizes)
            for final, rows in groupby(recording.rows, lambda row: row.final):
                moved = [
                    replace(row, workload=row.workload._replace(n=row.workload.n + step)) for row in rows
                ]
                store.add(moved, final=final is not None)
    return path


def seconds(repeats: int, *arguments: str | Path) -> tuple[float, float]:
    """Medians of the time on the clock and on the processor. A busy machine stretches only the first."""
    samples = []
    for _ in range(repeats):
        before, start = os.times(), time.perf_counter()
        subprocess.run([sys.executable, "-m", "shmoo", *arguments], check=True, stdout=subprocess.DEVNULL)
        after = os.times()
        used = after.children_user + after.children_system - before.children_user - before.children_system
        samples.append((time.perf_counter() - start, used))
    clock, processor = map(statistics.median, zip(*samples, strict=True))
    return clock, processor


def main() -> None:
    print("shmoo --help: {:.2f} s ({:.2f} s of CPU)".format(*seconds(11, "--help")))
    recording, times = read(shmoo.RECORDING), []
    with tempfile.TemporaryDirectory() as folder:
        for copies in (1, SCALE):
            db = enlarged(recording, copies, Path(folder, f"{copies}.sqlite"))
            problems = sum(len(comparison.problems) for comparison in shmoo.compare(db))
            times.append(seconds(3, "compare", db))
            size = f"{copies * len(recording.rows):,} rows of {problems:,} problems"
            print(f"shmoo compare, {size}: {times[-1][0]:.2f} s ({times[-1][1]:.2f} s of CPU)", flush=True)
    clock, processor = (large / small for small, large in zip(*times, strict=True))
    print(f"{SCALE} times the rows take {clock:.1f} times as long ({processor:.1f} times the CPU)")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
