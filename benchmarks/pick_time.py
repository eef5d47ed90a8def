"""The host's time for `import heuristics`, and for a pick on a problem that is new. Needs no GPU.

python benchmarks/pick_time.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

from heuristics import Device, Problem, schedule
from shmoo.sizes.suites import SUITES
from shmoo.workload import DIRECTIONS, workloads

REPEATS = 9
IMPORT = "import time; start = time.perf_counter(); import heuristics; print(time.perf_counter() - start)"


def import_ms() -> float:
    """From compiled files, as an installed package has them."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        runs = [
            subprocess.check_output([sys.executable, "-c", IMPORT], env=environment) for _ in range(REPEATS)
        ]
    return 1e3 * statistics.median(map(float, runs))


def pick_us(problem: Problem, device: Device) -> float:
    fresh = replace(problem)  # with none of what a problem remembers about itself
    start = time.perf_counter()
    schedule(fresh, device)
    return 1e6 * (time.perf_counter() - start)


def main() -> None:
    print(f"import heuristics: {import_ms():.0f} ms")
    h100 = Device.named("h100")
    for name, suite in SUITES.items():
        problems = [workload.problem() for workload in workloads(suite(), DIRECTIONS, None)]
        rounds = [[pick_us(problem, h100) for problem in problems] for _ in range(REPEATS)]
        times = [*map(statistics.median, zip(*rounds, strict=True))]
        print(f"{name:15} median {statistics.median(times):4.0f} us, slowest problem {max(times):4.0f} us")


if __name__ == "__main__":
    main()
