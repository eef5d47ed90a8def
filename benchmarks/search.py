"""How repeatable a sweep is, and how near the default search comes to the exhaustive one. Needs a GPU.

python benchmarks/search.py NEW_FOLDER [--sizes 20]
"""

import argparse
import os
import statistics
from pathlib import Path

import shmoo
from shmoo.workload import workloads


def spread_sizes(count: int) -> list[tuple[int, int, int, int]]:
    """Evenly spaced over the TIMM problems, from the smallest to the largest."""
    problems = workloads(shmoo.shapes(), ["forward"], "float16")
    return [problems[round(n * (len(problems) - 1) / max(1, count - 1))].shape for n in range(count)]


def best_times(db: Path, search: str, count: int) -> dict[str, float]:
    result = shmoo.sweep(spread_sizes(count), db=db, search=search, peers=False, fresh=True, progress=False)
    (comparison,) = result.comparisons
    each = result.seconds / len(comparison.problems)
    print(f"{db.stem}: {comparison.environment}, {comparison.statuses}, {each:.2f} s a problem", flush=True)
    return {problem.workload.key: problem.best_us for problem in comparison.problems}


def main(folder: Path, count: int) -> None:
    cache = folder / "compile-cache"
    cache.mkdir(parents=True)  # it must start empty
    os.environ["TRITON_CACHE_DIR"] = str(cache.absolute())
    first = best_times(folder / "walk-from-an-empty-cache.sqlite", "walk", count)
    second = best_times(folder / "walk-again.sqlite", "walk", count)
    gaps = [max(first[key] / second[key], second[key] / first[key]) - 1 for key in first]
    print(f"The two walks' best times differ by: median {statistics.median(gaps):.1%}, most {max(gaps):.1%}")
    whole = best_times(folder / "exhaustive.sqlite", "exhaustive", count)
    ratios = [first[key] / whole[key] for key in first]
    mean = statistics.geometric_mean(ratios)
    print(f"Walk over exhaustive: geometric mean {mean:.3f}, most {max(ratios):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sizes", type=int, default=20, help="each is searched forward and backward")
    options = parser.parse_args()
    main(options.folder, options.sizes)
