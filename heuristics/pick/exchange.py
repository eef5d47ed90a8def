"""How the blocks that share a result meet, and how they are laid out on the grid."""

from heuristics.arithmetic import cdiv, clamp
from heuristics.device import KIB, MAX_GRID_Y, OVERLAP_CAPABILITY, Device
from heuristics.model.geometry import Geometry
from heuristics.model.resources import MOST_SLOTS_IN_FLIGHT, resident_blocks
from heuristics.pick.clusters import (
    clusters_in_a_wave,
    obstacle_to_clustered_grid,
    obstacle_to_clustered_tile,
)
from heuristics.pick.draft import Draft
from heuristics.pick.facts import is_plain

# A mailbox slot carries 8 bytes of state, and a count needs none. More takes a second round of polling.
MOST_POLLED_STATE_BYTES = 12
# One block reads this much in one batch of loads, which is quicker than a launch that cannot overlap.
MOST_FINISHED_BYTES = 16 * KIB


def choose_exchange(draft: Draft) -> None:
    """Settles `cooperative`, `exchange_hops`, `reentrant`, `entrances`, `flip_grid` and `clustered`."""
    _choose_waiting(draft)
    _choose_entrances(draft)
    obstacle = obstacle_to_clustered_grid(draft, draft.geometry)
    if obstacle:
        _choose_flip(draft)
    else:
        draft.choose("flip_grid", True, "a cluster's blocks lie along grid x")
    draft.choose("clustered", not obstacle, obstacle or "partials go from SM to SM, with no trip to L2")


def _choose_waiting(draft: Draft) -> None:
    if draft.geometry.partials == 1:
        draft.choose("cooperative", False, "no block needs another's result")
    elif is_plain(draft.problem):
        draft.choose("cooperative", False, "a plain reduction never waits: the last block finishes it")
    elif not draft.device.cooperative_launch:
        draft.choose("cooperative", False, "this device has no cooperative launch")
    else:
        draft.choose("cooperative", True, "waiting is cheaper than a second launch, and keeps data on chip")
    draft.choose("exchange_hops", *hops_for(draft.geometry, draft.device))


def _choose_entrances(draft: Draft) -> None:
    tiles, fewest = draft.geometry.tiles, fewest_entrances(draft, draft.geometry)
    if fewest == 1:
        draft.choose("reentrant", False, "every output tile has blocks of its own")
    elif draft.problem.sums_across:
        draft.choose("reentrant", True, "a block adds up the summed outputs of many tiles in its registers")
    else:
        draft.choose("reentrant", True, f"the grid cannot hold all {tiles} output tiles at once")
    if draft.params.reentrant:
        draft.choose("entrances", max(fewest, min(2, tiles)), f"the fewest that cover {tiles} output tiles")
    else:
        draft.choose("entrances", 1, "there is no loop over output tiles")


def _choose_flip(draft: Draft) -> None:
    """Blocks start in order along grid x, so flipping puts blocks of different tiles on one SM."""
    problem, geometry, p = draft.problem, draft.geometry, draft.params
    # Neighbouring tiles of an outer reduction share cache lines, so they had better start together.
    # That matters less in a grouped one, unless it has several inputs.
    read_together = not p.fastest_dim or (p.grouped and problem.has_several_inputs)
    blocks_share_sms = geometry.blocks > draft.device.sm_count and not read_together
    streams_along_rows = (
        problem.is_elementwise and p.fastest_dim and problem.run_length == problem.reduce_size
    )
    if p.grid_splits == 1:
        draft.choose("flip_grid", False, "there are no splits to put on grid x")
    elif p.cooperative and p.entrances > 1:
        draft.choose(
            "flip_grid", True, "splits on grid x: the blocks that wait for each other start together"
        )
    elif p.cooperative and blocks_share_sms:
        reason = "splits on grid x: an SM's blocks serve different tiles, so one loads while another waits"
        draft.choose("flip_grid", True, reason)
    elif streams_along_rows and geometry.groups <= MAX_GRID_Y:
        draft.choose("flip_grid", True, "splits on grid x: blocks that start together read along one row")
    else:
        draft.choose("flip_grid", False, "tiles on grid x: blocks that start together read adjacent memory")


def choose_finishing(draft: Draft) -> None:
    """The last field of every regime."""
    geometry, device = draft.geometry, draft.device
    size = geometry.partial_sums * draft.problem.accumulator_itemsize
    if not size:
        draft.choose("finishes_sums", False, "there is no second sum")
    elif device.compute_capability >= OVERLAP_CAPABILITY:
        draft.choose("finishes_sums", False, "a second launch starts while this one ends, which is quicker")
    else:  # blocks that count themselves in would hold up any that wait behind them
        is_small = size <= MOST_FINISHED_BYTES and geometry.blocks <= resident_blocks(device, draft.params)
        draft.choose(
            "finishes_sums", is_small, f"the last block adds up {MOST_FINISHED_BYTES:,} bytes at most"
        )


def hops_for(geometry: Geometry, device: Device) -> tuple[int, str]:
    problem, partials = geometry.problem, geometry.partials
    if not geometry.params.cooperative:
        return 0, "no block waits for another"
    if geometry.params.clustered:  # by a pin
        return 1, f"a block reads its cluster's {partials} partials"
    if geometry.params.grouped:
        return 1, f"a block reads the {partials} partials of each of its groups"
    if problem.state_size * problem.accumulator_itemsize > MOST_POLLED_STATE_BYTES:
        return 0, "the state is too large to poll for, so blocks meet at a grid barrier"
    if partials * max(geometry.keep_tile / most_polled_per_thread(device), 1) <= geometry.threads:
        return 1, f"a block reads its tile's {partials} partials itself, with no relay"
    return 2, f"one block merges each result's {partials} partials, and relays it to the rest"


def most_polled_per_thread(device: Device) -> float:
    """For one thread to poll for more partials than this takes longer than a relay."""
    rounds = device.costs.relay_us // (MOST_SLOTS_IN_FLIGHT * device.costs.partial_us)
    return MOST_SLOTS_IN_FLIGHT * max(1, rounds)


def fewest_entrances(draft: Draft, geometry: Geometry) -> int:
    p, tiles = geometry.params, geometry.tiles
    # Blocks that wait must all be resident. And for a second sum, more blocks would only add partial sums.
    only_resident = p.cooperative or geometry.problem.sums_across
    at_once = resident_blocks(draft.device, p) // p.grid_splits if only_resident else tiles
    if at_once < tiles and not obstacle_to_clustered_tile(draft, geometry):
        at_once = clusters_in_a_wave(draft, geometry, p.grid_splits) or at_once
    at_once, period = clamp(at_once, 1, MAX_GRID_Y if p.flip_grid else tiles), geometry.period
    # An entrance takes whole results.
    return 1 if at_once >= tiles else cdiv(tiles, max(1, at_once // period) * period)
