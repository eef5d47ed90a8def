"""From a sweep, new or stored, to a device profile."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from heuristics import Device, ReductionParams, schedule
from schedulers.files import profile_path, write_atomically
from shmoo.calibration.fitting import fit
from shmoo.calibration.scoring import Calibration, left_out, scores
from shmoo.results import store
from shmoo.results.cards import device_of
from shmoo.results.frame import to_frame
from shmoo.results.recorded import Recorded, recorded
from shmoo.results.row import INTERPRETER, Environment
from shmoo.settings import Settings
from shmoo.sizes.suites import SUITES
from shmoo.tuning.measurer import Measurer
from shmoo.tuning.session import Session
from shmoo.tuning.stored_best import StoredBest
from shmoo.workload import Workload

# Fewer would leave most constants to the noise of a few rows.
FEWEST_PROBLEMS = 4
NO_GPU = "calibrating needs a GPU, and none is visible. `--results DB` fits a stored sweep without one"

Problems = dict[Environment, list[Recorded]]


def from_new_sweep(db: Path, output: Path | None, settings: Settings, shown: bool) -> list[Calibration]:
    swept = Session(SUITES["calibration"](), db, settings, shown=shown, refusal_with_no_gpu=NO_GPU).run()

    def time_picks(fitted: Mapping[Environment, Device], workloads: set[Workload]) -> Problems:
        """In one final with the old pick and the best, since a search need not have visited the new one."""
        best = StoredBest(db)

        def entrants(measurer: Measurer, workload: Workload) -> Iterator[ReductionParams]:
            yield schedule(workload.problem(), fitted[measurer.environment])
            yield from best(measurer, workload)

        sizes = [workload.size for workload in workloads if workload.size]
        Session(sizes, db, replace(settings, fresh=True, budget=None), shown=shown, entrants=entrants).run()
        return _problems(db)

    return _calibrate(_problems(db), swept.devices, output, time_picks)


def from_results(db: Path, output: Path | None, device: Device | None) -> list[Calibration]:
    """The latest versions of each card. A pick that `db` lacks is not scored."""
    stored = _problems(db)
    latest: dict[str, Environment] = {}
    for environment in stored:
        if environment.card != INTERPRETER:
            latest.setdefault(environment.card, environment)
    if not latest:
        raise ValueError(f"{db} has no times from a GPU, so there is nothing to fit")
    devices = {where: replace(device or device_of(card), name=card) for card, where in latest.items()}
    return _calibrate(stored, devices, output, lambda *_: stored)


def _calibrate(
    stored: Problems,
    devices: Mapping[Environment, Device],
    output: Path | None,
    time_picks: Callable[[Mapping[Environment, Device], set[Workload]], Problems],
) -> list[Calibration]:
    if output and len(devices) > 1:
        raise ValueError(
            f"one file cannot hold the profiles of {len(devices)} models of card: give no output"
        )
    searched = {where: _searched(problems) for where, problems in stored.items()}
    held = left_out(problem.workload for where in devices for problem in searched.get(where, ()))
    used = {where: [p for p in searched.get(where, ()) if p.workload not in held] for where in devices}
    for where, problems in used.items():
        if len(problems) < FEWEST_PROBLEMS:
            raise ValueError(
                f"only {len(problems)} searched problems on {where.card} are left to fit, "
                f"and {FEWEST_PROBLEMS} are needed: sweep more sizes, or for longer"
            )
    fitted = {where: fit(used[where], device) for where, device in devices.items()}
    timed, found = time_picks(fitted, held), []
    for where, device in devices.items():
        judged = [problem for problem in _searched(timed[where]) if problem.workload in held]
        count, (before, after) = scores(judged, (device, fitted[where]))
        path = output or profile_path(device.name)
        counts = (len(used[where]), count, len(judged) - count)
        found.append(Calibration(device, fitted[where], *counts, before, after, path))
        write_atomically(path, json.dumps(found[-1].device.to_dict(), indent=1))
    return found


def check_output(output: Path) -> None:
    """Only a profile is replaced."""
    if output.exists():
        try:
            Device.load(output)
        except ValueError as error:
            raise ValueError(f"{error}. It is left as it is: choose another output") from None


def _problems(db: Path) -> Problems:
    return recorded(to_frame(store.read(db), db))


def _searched(problems: Sequence[Recorded]) -> list[Recorded]:
    return [problem for problem in problems if len(problem.rounds.get(None, ())) > 1]
