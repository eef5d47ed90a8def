"""How many blocks share one result. Rules list the few counts that make sense, and the cost model chooses."""

from typing import NamedTuple

from heuristics.arithmetic import cdiv, ceil_pow2, clamp
from heuristics.device import KIB
from heuristics.model.cost import prediction
from heuristics.model.geometry import Geometry
from heuristics.model.resources import resident_blocks
from heuristics.pick.clusters import clusters_in_a_wave, obstacle_to_clustered_grid
from heuristics.pick.draft import Draft
from heuristics.pick.exchange import fewest_entrances, hops_for
from heuristics.pick.facts import (
    USUAL_REGISTER_LIMIT,
    has_weights_along_rows,
    is_narrow,
    is_plain,
    on_chip_bytes,
    spans_axes,
)
from heuristics.pick.residency import held_while_polling, most_held_tiles, most_unrolled

# The model's usual error between two schedules. Within it, the more usual of them wins.
MODEL_ERROR = 0.03
# One block takes several times an exchange to read this much. With most SMs idle too, the model need
# not be asked.
MOST_UNSPLIT_BYTES = 512 * KIB
LEAST_BUSY_SHARE = 0.25
# Beyond this many times what the registers hold, waves of clusters beat a stream, by more than the model
# predicts. Other waves do from twice as much.
MOST_STREAMED = 2
# A wave whose rows have weights holds this many tiles in 128 registers. With more, a cluster's kernel spills.
MOST_HELD_BESIDE_WEIGHTS = 13


class Waves(NamedTuple):
    """Each wave takes `tiles` output tiles, and `splits` blocks hold each tile's data in their registers."""

    splits: int
    tiles: int
    clustered: bool

    @property
    def reason(self) -> str:
        return f"{self.splits} blocks hold a tile's data, so waves of {self.tiles} tiles read memory once"


def choose_splits_by_model(draft: Draft) -> None:
    if not draft.is_settled("grid_splits"):  # the model takes much of a pick's time
        splits, reason = next(iter(ranked_splits(draft).items()))
        draft.choose("grid_splits", splits, reason)


def choose_waves_if_any(draft: Draft) -> None:
    if waves := waves_for(draft, draft.geometry):
        draft.choose("grid_splits", waves.splits, waves.reason)


def ranked_splits(draft: Draft) -> dict[int, str]:
    """The counts that make sense, each with its reason, the best first."""
    options = _sensible_splits(draft)
    if len(options) == 1:
        return options
    times = {splits: _predicted_us(draft, splits) for splits in options}
    as_good_as_best = (1 + MODEL_ERROR) * min(times.values())
    order = sorted(times, key=lambda splits: max(as_good_as_best, times[splits]))
    told = ", ".join(f"{time:.1f} us for {splits}" for splits, time in times.items())
    if times[order[0]] > min(times.values()):
        told += f"; within {MODEL_ERROR:.0%}, the one listed first wins"
    return {splits: f"{options[splits]} (the model gives {told})" for splits in order}


def waves_for(draft: Draft, geometry: Geometry) -> Waves | None:
    """None if one block holds a tile's data, if the card holds every tile's, or if it cannot hold one's."""
    held = most_held_tiles(draft.problem, geometry.params)
    if geometry.max_splits <= held or not _may_wait(draft):
        return None
    if draft.problem.fastest_dim and has_weights_along_rows(draft.problem):
        held = min(
            held, cdiv(MOST_HELD_BESIDE_WEIGHTS * geometry.params.register_limit, USUAL_REGISTER_LIMIT)
        )
    holders = cdiv(geometry.max_splits, held_while_polling(draft, held))
    resident, period = resident_blocks(draft.device, geometry.params), geometry.period
    most_tiles = resident // (holders * period) * period  # a wave takes whole results
    if not 0 < most_tiles < geometry.tiles:
        return None
    size = min(ceil_pow2(holders), geometry.max_splits)  # which divides a GPC best
    clusters = clusters_in_a_wave(draft, geometry, size)
    most_tiles = clusters or most_tiles
    count = cdiv(geometry.tiles, most_tiles)
    tiles = cdiv(geometry.tiles, count * period) * period  # as even as can be
    return Waves(size if clusters else min(resident // tiles, geometry.max_splits), tiles, bool(clusters))


def _sensible_splits(draft: Draft) -> dict[int, str]:
    """The most usual first."""
    problem, geometry, p, sms = draft.problem, draft.geometry, draft.params, draft.device.sm_count
    # A pinned loop takes at least two entrances, so half of the tiles are in the grid at once.
    tiles = cdiv(geometry.tiles, 2) if p.reentrant and "entrances" not in draft.pins else geometry.groups
    resident = resident_blocks(draft.device, p)
    filling = clamp(resident // tiles, 1, geometry.max_splits)
    one_each = clamp(sms // tiles, 1, geometry.max_splits)

    if geometry.max_splits == 1:
        options = {1: "one tile covers a whole reduction"}
    elif filling == 1:
        options = {1: f"{tiles} output tiles are enough blocks"}
    else:
        options = {filling: f"{filling * tiles} blocks share the work, of {resident} that can be resident"}
        if 1 < one_each != filling:
            options[one_each] = f"{one_each * tiles} blocks, at most one an SM; more would only add partials"
        hopeless = tiles < LEAST_BUSY_SHARE * sms and problem.input_bytes > tiles * MOST_UNSPLIT_BYTES
        if problem.accumulators and p.row_fold == 1 and not p.reentrant and not hopeless:
            options[1] = "one block reads a whole reduction sooner than several could exchange their results"

    # Waves need long runs of memory, as rows are, loads that fill their registers, and a quick last pass.
    vector = p.vectorize_factor
    worth_holding = draft.pins.get(
        "persistent", not (is_narrow(problem, vector) or spans_axes(problem, vector))
    )
    if problem.fastest_dim and worth_holding and not p.shared_tiles and (waves := waves_for(draft, geometry)):
        if problem.input_bytes * (1 if waves.clustered else 0.5) > MOST_STREAMED * on_chip_bytes(
            draft.device
        ):
            return {waves.splits: waves.reason}
        options.setdefault(waves.splits, waves.reason)
    return options


def _predicted_us(draft: Draft, splits: int) -> float:
    """With the usual values in the fields that are not settled yet."""
    problem, device = draft.problem, draft.device
    geometry = draft.geometry.varied(grid_splits=splits)
    geometry = geometry.varied(cooperative=_may_wait(draft) and geometry.partials > 1)
    holds_nothing = is_plain(problem) or geometry.exchange == "launches"
    held = 0 if holds_nothing else most_held_tiles(problem, geometry.params)
    batch = most_unrolled(problem, geometry.params)
    if geometry.steps <= held:
        tiles = {"persistent": True, "unroll_factor": geometry.steps}
    else:
        tiles = {"cached_tiles": held, "unroll_factor": min(batch, geometry.steps - held)}
    geometry = geometry.varied(exchange_hops=hops_for(geometry, device)[0], **tiles)
    if (entrances := fewest_entrances(draft, geometry)) > 1:
        geometry = geometry.varied(entrances=entrances)
    if not obstacle_to_clustered_grid(draft, geometry):
        geometry = geometry.varied(clustered=True)
    return prediction(geometry, device).us


def _may_wait(draft: Draft) -> bool:
    allowed = draft.device.cooperative_launch and draft.pins.get("cooperative", True)
    return allowed and not is_plain(draft.problem)
