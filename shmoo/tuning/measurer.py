"""One device's work, a contender at a time. Whatever a contender is to blame for becomes a row."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import lru_cache
from pathlib import Path
from typing import Any

from heuristics import Device, ReductionParams
from schedulers.codegen.program import Code
from shmoo.pool import Outcome, Station, Task
from shmoo.pool.failures import MACHINE
from shmoo.pool.interface import MachineFault
from shmoo.results.fingerprint import fingerprint
from shmoo.results.row import INPUTS, INTERPRETER, LATEST, Contender, Environment, Row
from shmoo.settings import Settings
from shmoo.tuning.dumps import Dump
from shmoo.workload import Workload

TASKS = "shmoo.measure.tasks"
BUILD = "shmoo.measure.building:build"
# Compiling, making inputs and torch.compile's own tuning all take longer than a kernel should.
SLOW_STEP_TIMEOUTS = 10
# Compiling a peer takes a CUDA context, in every compile process.
CONTEXT_BYTES = 2 << 30
KEPT_PROGRAMS = 1024  # more than the open jobs have compiling


class Measurer:
    def __init__(self, station: Station, settings: Settings) -> None:
        self.station, self.settings = station, settings
        info = station.info
        self.device = Device.from_dict(info["device"])
        self.timed = info["card"] != INTERPRETER
        timing = (settings.timer, settings.l2) if self.timed else ("", "")
        self.environment = Environment(info["card"], info["torch"], info["triton"], LATEST, *timing)
        self._builds: dict[tuple[Code, ...], Future[Outcome]] = {}
        self._prepared: Workload | None = None
        # Compiling and storing a row each ask for it.
        self._program = lru_cache(KEPT_PROGRAMS)(
            lambda workload, params: workload.program(self.device, params)
        )

    def kernel(self, workload: Workload, params: ReductionParams) -> str:
        return fingerprint(self._program(workload, params))

    def build(self, workload: Workload, params: ReductionParams, urgent: bool = False) -> Future[Outcome]:
        """Compile in the background, once for all the problems that share the kernel."""
        dumping = self.settings.dump is not None
        if not self.timed and not dumping:
            nothing: Future[Outcome] = Future()
            nothing.set_result(Outcome("ok", []))
            return nothing
        arguments = {"workload": workload, "params": params.to_dict(), "device": self.device.to_dict()}
        task = Task(BUILD, arguments | {"inspect": dumping}, SLOW_STEP_TIMEOUTS * self.settings.timeout)
        if dumping:  # a night's PTX is too much to keep
            return self.station.compile(task, urgent)
        code = tuple(program.code for program in self._program(workload, params).chain)
        if code not in self._builds:
            self._builds[code] = self.station.compile(task, urgent)
        return self._builds[code]

    def build_peers(self, workload: Workload) -> list[Future[Outcome]]:
        """Only a head start: if it fails, the worker compiles for itself and reports the cause."""
        if self.station.info["free_bytes"] < CONTEXT_BYTES * self.station.compile_processes:
            return []
        return [self.station.compile(self._task("precompile_peer", slow=True, workload=workload))]

    def prepare(self, workload: Workload) -> Row | None:
        """Make the inputs, so that no contender is blamed for them. Returns a row only if that fails."""
        if self._prepared != workload:
            outcome = self._run("prepare", workload, slow=True)
            if outcome.status != "ok":
                return self._row(workload, INPUTS, outcome)
            self._prepared = workload
        return None

    def measure(
        self,
        workload: Workload,
        contender: Contender,
        built: Outcome | None,
        hopeless_us: float | None = None,
    ) -> Row:
        """`built` is the outcome of `build`, for a schedule."""
        if built is not None and built.status != "ok":
            self._check_machine(built)
            stage, outcome = "compile", Outcome(built.status, message=f"while compiling: {built.message}")
        else:
            timing = {"timer": self.settings.timer, "timing_ms": self.settings.timing_ms}
            arguments = {"contender": _encode(contender), "hopeless_us": hopeless_us, **timing}
            stage, outcome = "run", self._run("measure", workload, slow=built is None, **arguments)
        row = self._row(workload, contender, outcome)
        if self.settings.dump is not None and built is not None:
            Dump(Path(self.settings.dump), self.device, row).write(built.value or [], stage)
        return row

    def check(self, workload: Workload, contender: Contender) -> Row:
        slow = isinstance(contender, str)
        return self._row(
            workload, contender, self._run("check", workload, slow, contender=_encode(contender))
        )

    def final(self, workload: Workload, contenders: Sequence[Contender]) -> list[Row] | Outcome:
        """Rows that were timed interleaved, or the failure, for which no single contender is to blame."""
        timing = {"timer": self.settings.timer, "timing_ms": self.settings.timing_ms}
        outcome = self._run("final", workload, slow=True, contenders=[*map(_encode, contenders)], **timing)
        if outcome.status != "ok":
            return outcome
        results = zip(contenders, outcome.value, strict=True)
        return [self._row(workload, contender, Outcome("ok", value)) for contender, value in results]

    def _task(self, name: str, slow: bool, **arguments: Any) -> Task:
        return Task(f"{TASKS}:{name}", arguments, self.settings.timeout * (SLOW_STEP_TIMEOUTS if slow else 1))

    def _run(self, name: str, workload: Workload, slow: bool, **arguments: Any) -> Outcome:
        outcome = self.station.run(
            self._task(name, slow, workload=workload, l2=self.settings.l2, **arguments)
        )
        if outcome.status != "ok":
            self._prepared = None  # the worker may be a new one
        self._check_machine(outcome)
        return outcome

    def _check_machine(self, outcome: Outcome) -> None:
        if outcome.status == MACHINE:
            cause = outcome.message.partition("\n")[0]
            raise MachineFault(
                f"the host of device {self.station.name} cannot compile or run kernels: {cause}. "
                "If a cache folder is read-only or full, set TRITON_CACHE_DIR (for torch.compile, "
                "TORCHINDUCTOR_CACHE_DIR) to another. No schedule is blamed, and the same command resumes"
            )

    def _row(self, workload: Workload, contender: Contender, outcome: Outcome) -> Row:
        result: dict[str, Any] = outcome.value or {"status": outcome.status, "message": outcome.message}
        where: dict[str, Any] = {"environment": self.environment, "station": self.station.name}
        where["kernel"] = "" if isinstance(contender, str) else self.kernel(workload, contender)
        if result.get("kernel", where["kernel"]) != where["kernel"]:
            raise MachineFault(
                f"the worker of device {self.station.name} generates another kernel for {workload} than this "
                "process does: the hosts have different versions, or the code changed during the sweep"
            )
        return Row(workload=workload, contender=contender, **where | result)


def _encode(contender: Contender) -> Any:
    return contender if isinstance(contender, str) else contender.to_dict()
