"""One measurement. A failure is a row too."""

from dataclasses import dataclass
from typing import NamedTuple

from heuristics import ReductionParams
from heuristics.display import printable
from shmoo.workload import Workload

INTERPRETER = "interpreter"  # the card of rows that ran with no GPU
SCHEDULE = "schedule"  # the contender of rows that have params
PEERS = ("cudnn", "aten", "torch.compile", "liger")
LIGER_WIDTH = 65_536  # it holds a row in one block, and refuses longer ones
LIMIT = "limit"
INPUTS = "inputs"  # the contender of a row that says why a problem's tensors could not be made
LATEST = "latest"  # the generator of each problem's latest revision

Contender = ReductionParams | str

_ABBREVIATIONS = {
    "vectorize_factor": "v",
    "tile_width": "w",
    "row_fold": "fold",
    "num_warps": "warps",
    "rows_per_thread": "rows",
    "register_limit": "regs",
    "grid_splits": "splits",
    "cooperative": "coop",
    "clustered": "cluster",
    "exchange_hops": "hops",
    "flip_grid": "flip",
    "unroll_factor": "unroll",
    "cached_tiles": "cached",
    "num_stages": "stages",
    "shared_tiles": "shared",
    "finishes_sums": "finish",
}


def peers_of(workload: Workload, has_liger: bool) -> list[str]:
    """Those that have the op."""
    size = workload.size
    if size is None:
        return ["torch.compile"]
    row = size.dims == (len(size.tensor_shape) - 1,) and size.tensor_shape[-1] <= LIGER_WIDTH
    liger = has_liger and (
        size.op == "group_norm" or (row and size.op in ("layer_norm", "rms_norm", "softmax"))
    )
    cudnn = size.op == "batch_norm" and workload.dtype != "bfloat16"  # torch gives it no such input
    return [peer for peer, able in zip(PEERS, (cudnn, True, True, liger), strict=True) if able]


def abbreviation(field: str) -> str:
    return _ABBREVIATIONS.get(field, field)


def short_name(contender: Contender, separator: str = " ") -> str:
    """Different for different params, and safe in a file name."""
    if isinstance(contender, str):
        return contender
    words = ((abbreviation(name), value) for name, value in contender.in_use().items())
    return separator.join(name if value is True else f"{name}{value}" for name, value in words)


class Environment(NamedTuple):
    """Times compare only within one of these."""

    card: str
    torch: str
    triton: str
    generator: str
    """LATEST, or "latest-1" and so on for earlier revisions. Release 0.1.0 put a digest of its files here."""
    timer: str
    l2: str

    def __str__(self) -> str:
        timing = "" if self.card == INTERPRETER else f", {self.timer} timer, L2 {self.l2}"
        generator = "" if self.generator == LATEST else f", generator {self.generator}"
        return printable(f"{self.card} (torch {self.torch}, Triton {self.triton}{generator}{timing})")


@dataclass(frozen=True, kw_only=True)
class Row:
    environment: Environment
    workload: Workload
    contender: Contender
    status: str
    time_us: float | None = None
    spread_us: float | None = None
    message: str = ""
    is_pick: bool = False
    final: int | None = None
    """The same number for rows that were timed interleaved; None for a row of the search."""
    station: str = ""
    measured_at: str = ""
    id: int | None = None
    kernel: str = ""
    """A schedule's fingerprint."""
    revision: str = ""
    """Shared by a problem's rows for as long as none of their kernels changes."""

    @property
    def params(self) -> ReductionParams | None:
        return None if isinstance(self.contender, str) else self.contender

    @property
    def contender_name(self) -> str:
        return self.contender if isinstance(self.contender, str) else SCHEDULE

    @property
    def time(self) -> float | None:
        """The time, if it counts."""
        return self.time_us if self.status == "ok" else None
