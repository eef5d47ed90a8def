"""The host's time for `import heuristics`, and for a pick on a problem that is new. Needs no GPU.

python benchmarks/pick_time.py [FOLDER ...]

Each FOLDER is another copy of the project, such as a release. The copies take turns on each problem, so that
a busy host slows them alike.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from shmoo.terminal import table_text

PACKAGES = ("heuristics", "schedulers", "shmoo")
REPEATS = 9
IMPORT = "import time; start = time.perf_counter(); import heuristics; print(time.perf_counter() - start)"


class Copy:
    """The heuristics in one folder, and the problems of its suites."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "heuristics").is_dir():
            sys.exit(f"{folder} is no copy of the project: it has no heuristics folder")
        for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
            del sys.modules[name]
        sys.path.insert(0, str(folder))
        heuristics, work = import_module("heuristics"), import_module("shmoo.workload")
        self.folder, self.schedule, self.h100 = folder, heuristics.schedule, heuristics.Device.named("h100")
        self.suites = {
            name: {one.key: one.problem() for one in work.workloads(suite(), work.DIRECTIONS, None)}
            for name, suite in import_module("shmoo.sizes.suites").SUITES.items()
        }

    def import_ms(self) -> float:
        """From compiled files, as an installed package has them."""
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
            command = [sys.executable, "-c", IMPORT]
            runs = [
                subprocess.check_output(command, env=environment, cwd=self.folder) for _ in range(REPEATS)
            ]
        return 1e3 * statistics.median(map(float, runs))

    def pick_us(self, suite: str, key: str) -> float:
        fresh = replace(self.suites[suite][key])  # with none of what a problem remembers about itself
        start = time.perf_counter()
        self.schedule(fresh, self.h100)
        return 1e6 * (time.perf_counter() - start)


def median_us(copies: list[Copy], suite: str, key: str) -> list[float]:
    rounds = [[copy.pick_us(suite, key) for copy in copies] for _ in range(REPEATS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*")
    folders = parser.parse_args().folders
    copies = [Copy(Path(folder).resolve()) for folder in [Path(__file__).parents[1], *folders]]
    rows = [("import", *(f"{copy.import_ms():.0f} ms" for copy in copies))]
    for suite, problems in copies[0].suites.items():
        shared = [key for key in problems if all(key in copy.suites.get(suite, ()) for copy in copies)]
        columns = zip(*(median_us(copies, suite, key) for key in shared), strict=True)
        cells = [f"median {statistics.median(us):.0f} us, slowest {max(us):.0f} us" for us in columns]
        if cells:
            rows.append((suite, *cells))
    print(table_text(rows, ("", *(copy.folder.name for copy in copies))))


if __name__ == "__main__":
    main()
