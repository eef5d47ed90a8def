"""The schedules that are worth timing: a grid around the heuristic's pick, and variations on the pick."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from heuristics.arithmetic import cdiv, ceil_pow2, clamp
from heuristics.device import MAX_ACCESS_BYTES, MAX_REGISTERS_PER_THREAD, Device
from heuristics.model.geometry import Geometry
from heuristics.params import ReductionParams
from heuristics.pick.draft import VIEW_FIELDS
from heuristics.pick.facts import USUAL_REGISTER_LIMIT, is_plain
from heuristics.pick.pipelines import PIPELINE_STAGES, PIPELINED_UNROLL
from heuristics.pick.residency import PIPELINE_TILES
from heuristics.pick.scheduling import schedule
from heuristics.problem import Problem

Pins = Mapping[str, Any]

TILE_FIELDS = ("vectorize_factor", "tile_width", "num_warps")
# With under half of the pick's lanes, loads queue up behind each other.
MOST_STEPS_OVER_PICK = 2.5
FEW_STEPS = 16


class Point(NamedTuple):
    """Doublings from the pick."""

    vector: int = 0
    width: int = 0
    warps: int = 0
    blocks: int = 0


# One thing doubles; or two change so that a thread keeps its number of loads, or a tile its height.
_MOVES = (
    *(Point(vector=1), Point(width=1), Point(warps=1), Point(blocks=1)),
    *(
        Point(vector=1, warps=-1),
        Point(vector=1, blocks=-1),
        Point(warps=1, blocks=-1),
        Point(vector=1, width=1),
        Point(width=1, warps=1),
    ),
)


def candidates(problem: Problem, device: Device, **pins: Any) -> list[ReductionParams]:
    """Distinct legal schedules that have the pinned values. The first is the heuristic's pick."""
    space = _Space(problem, device, pins) if pins else _unpinned(problem, device)
    return list(dict.fromkeys([space.pick, *space.variations, *space.grid.values()]))


def neighbours(problem: Problem, device: Device, params: ReductionParams) -> list[ReductionParams]:
    """The candidates that are one move from `params`, which is a candidate itself."""
    space = _unpinned(problem, device)
    reached = {
        Point(*(here + sign * step for here, step in zip(point, move, strict=True)))
        for point, there in space.grid.items()
        if there == params
        for move, sign in product(_MOVES, (1, -1))
    }
    variations = space.variations if params == space.pick else []
    near = [*variations, *(there for point, there in space.grid.items() if point in reached)]
    return [other for other in dict.fromkeys(near) if other != params]


class _Space:
    def __init__(self, problem: Problem, device: Device, pins: Pins) -> None:
        self.problem, self.device, self.pins = problem, device, pins
        self.pick = schedule(problem, device, **pins)
        self.geometry = Geometry(problem, self.pick)
        points = map(Point._make, sorted(product((-1, 0, 1), repeat=4), key=lambda p: sum(map(abs, p))))
        self.grid = {point: params for point in points if (params := self._at(point))}
        self.variations = [params for change in self._changes() if (params := self._pinned(change))]

    def _schedule(self, pins: Pins) -> ReductionParams:
        view = {field: getattr(self.pick, field) for field in VIEW_FIELDS}
        return schedule(self.problem, self.device, **{**view, **pins, **self.pins})

    def _pinned(self, pins: Pins) -> ReductionParams | None:
        with suppress(ValueError):
            params = self._schedule(pins)
            most_steps = max(FEW_STEPS, MOST_STEPS_OVER_PICK * self.geometry.steps)
            whole_change = not pins.keys().isdisjoint((*VIEW_FIELDS, "persistent"))
            least = min(USUAL_REGISTER_LIMIT, self.pick.register_limit)
            starved = params.register_limit < least and "grouped" not in pins
            # Many narrow tiles compile slowly, and gain nothing over half as many wide ones.
            geometry = Geometry(self.problem, params)
            widest = geometry.problem.max_vectorize_factor(params.row_fold)
            wasteful = params.held_tiles > FEW_STEPS and params.vectorize_factor < widest
            if not starved and not wasteful and (geometry.steps <= most_steps or whole_change):
                return params
        return None

    def _at(self, point: Point) -> ReductionParams | None:
        if not any(point):
            return self.pick
        tile = {
            field: int(getattr(self.pick, field) * 2**n) for field, n in zip(TILE_FIELDS, point, strict=False)
        }
        if self.pick.grid_splits * self.pick.row_fold == 1:
            return self._pinned(tile | {"grid_splits": 2 if point.blocks > 0 else 1})
        if self.pick.reentrant:  # waves fill the card whatever the tile
            return None if point.blocks else self._pinned(tile)
        try:
            shaped = Geometry(self.problem, self._schedule(tile))
        except ValueError:
            return None
        # The pick's blocks, before they were rounded down to whole splits.
        quarter = cdiv(self.device.sm_count, 4)
        blocks = self.device.sm_count * ceil_pow2(cdiv(self.geometry.blocks, quarter)) * 2**point.blocks // 4
        splits = clamp(int(blocks) // shaped.groups, 1, shaped.max_splits)
        kept = {"row_fold": shaped.params.row_fold, "reentrant": shaped.params.reentrant}
        params = self._pinned(tile | kept | {"grid_splits": splits})
        return params if params and (params.cooperative or not self.pick.cooperative or splits == 1) else None

    def _changes(self) -> Iterator[Pins]:
        pick = self.pick
        tile = {field: getattr(pick, field) for field in TILE_FIELDS}
        grid = tile | {"row_fold": pick.row_fold, "grid_splits": pick.grid_splits}
        yield grid | {"flip_grid": not pick.flip_grid}
        # Rows that are not folded must still have two tiles to loop over.
        halved = min(pick.tile_width, max(pick.vectorize_factor, ceil_pow2(self.problem.keep_size) // 2))
        yield tile | {"reentrant": True} | ({"tile_width": halved} if pick.row_fold > 1 else {})
        yield tile | {"row_fold": 1}
        yield {"reentrant": False}
        yield {"cooperative": not pick.cooperative}
        yield {"grid_splits": 1}
        yield {"clustered": not pick.clustered}
        yield from (grid | {"exchange_hops": hops} for hops in (0, 1, 2))
        yield tile | {"register_limit": USUAL_REGISTER_LIMIT}
        yield {"grouped": not pick.grouped}
        if (
            self.problem.can_peel
            and self.problem.max_vectorize_factor() * self.problem.itemsize < MAX_ACCESS_BYTES
        ):
            yield {"peeled": not pick.peeled, "staged": False}
        if not is_plain(self.problem):
            yield {"staged": not pick.staged, "peeled": False}
        yield vars(pick) | {"finishes_sums": not pick.finishes_sums}
        if is_plain(self.problem):
            yield grid | {"persistent": not pick.persistent}
        if self.geometry.problem.fastest_dim or pick.grouped:
            yield from ({"persistent": persistent} for persistent in (True, False))  # waves, or one stream
            yield tile | {"register_limit": MAX_REGISTERS_PER_THREAD}
            for rows in (cdiv(pick.rows_per_thread, 2), 2 * pick.rows_per_thread):
                yield tile | {"rows_per_thread": rows}
        if self.problem.sums_across:
            yield from (grid | {"num_stages": stages} for stages in (1, 2, PIPELINE_STAGES))
            yield grid | {"reentrant": True, "entrances": 2 * pick.entrances}
        if pick.persistent and pick.cooperative and pick.entrances > 1:
            yield from (grid | {"num_stages": stages} for stages in (1, 2))
        if pick.shared_tiles:  # what shared memory leaves is L1, in which loads in flight land
            yield from (grid | {"shared_tiles": pick.shared_tiles * quarters // 4} for quarters in (0, 3))
        if not pick.persistent:
            narrower = cdiv(pick.vectorize_factor, 2)
            yield tile | {"vectorize_factor": narrower, "cached_tiles": min(pick.cached_tiles, FEW_STEPS)}
            yield tile | {"register_limit": MAX_REGISTERS_PER_THREAD}
            for tiles in (pick.cached_tiles // 2, pick.cached_tiles + PIPELINE_TILES - 1):
                yield grid | {"cached_tiles": tiles}
            yield grid | {"unroll_factor": cdiv(pick.unroll_factor, 2)}
            yield grid | {"num_stages": 1}
            for stages in (PIPELINE_STAGES - 1, PIPELINE_STAGES):
                yield grid | {"num_stages": stages, "unroll_factor": PIPELINED_UNROLL}


@lru_cache(64)
def _unpinned(problem: Problem, device: Device) -> _Space:
    return _Space(problem, device, {})
