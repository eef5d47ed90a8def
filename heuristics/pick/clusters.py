"""Whether the blocks that share a result should be a cluster, whose exchange never leaves the SMs."""

from heuristics.device import MAX_CLUSTER_BLOCKS, Device
from heuristics.model.geometry import Geometry
from heuristics.model.resources import resident_blocks
from heuristics.pick.draft import Draft

# The card's SMs come in sets of about this many, called GPCs. A cluster runs on different SMs of one GPC.
GPC_SMS = 16
# Some GPCs have a pair of SMs more or fewer, so only this share of all SMs is in such a set.
WHOLE_GPC_SHARE = 0.91


def clusters_at_once(device: Device, size: int) -> int:
    """The clusters of `size` blocks that run together, if every block has an SM to itself."""
    if size == 2:  # SMs come in pairs
        return device.sm_count // 2
    return int(device.sm_count * WHOLE_GPC_SHARE / GPC_SMS * (GPC_SMS // size))


def obstacle_to_any_cluster(draft: Draft) -> str | None:
    """What in the device or the pins rules clusters out, if anything."""
    pins = draft.pins
    if not draft.device.has_clusters or not draft.device.cooperative_launch:
        return "this device has no clusters"
    needed = {"clustered": True, "cooperative": True, "exchange_hops": 1, "flip_grid": True, "row_fold": 1}
    others = [field for field, value in needed.items() if pins.get(field, value) != value]
    return f"{others[0]} is pinned" if others else None


def obstacle_to_clustered_tile(draft: Draft, geometry: Geometry) -> str | None:
    """What keeps the blocks of one output tile from being a cluster, if anything."""
    p = geometry.params
    if not p.cooperative:
        return "no block waits for another"
    if obstacle := obstacle_to_any_cluster(draft):
        return obstacle
    if p.row_fold * geometry.reach > 1:
        return "a result's partials come from several tiles"
    if p.grid_splits > MAX_CLUSTER_BLOCKS:
        return f"a cluster has at most {MAX_CLUSTER_BLOCKS} blocks"
    return None if p.exchange_hops == 1 else "blocks do not read each other's partials themselves"


def obstacle_to_clustered_grid(draft: Draft, geometry: Geometry) -> str | None:
    """The same for the whole grid. Clusters that share SMs lose to a mailbox, except in short waves."""
    if obstacle := obstacle_to_clustered_tile(draft, geometry):
        return obstacle
    most = clusters_at_once(draft.device, geometry.params.grid_splits)
    in_waves = _has_short_waves(draft) and geometry.params.entrances > 1
    if geometry.groups > most and not (draft.pins.get("clustered") or in_waves):
        return f"the grid would have {geometry.groups} clusters, and about {most} get SMs of their own"
    return None


def _has_short_waves(draft: Draft) -> bool:
    """Whether each block of a wave holds only its part of one row, so that exchanges follow quickly."""
    return draft.problem.fastest_dim and not draft.problem.sums_across


def clusters_in_a_wave(draft: Draft, geometry: Geometry, size: int) -> int | None:
    """The clusters of `size` blocks in one wave, or None if waves should not use clusters.

    Clusters leave some SMs idle. That pays for a block with running sums, whose SM has no other block to
    work on while it waits, and for short waves, which have many exchanges.
    """
    per_sm = resident_blocks(draft.device, geometry.params) // draft.device.sm_count
    wanted = draft.pins.get("clustered") or (draft.problem.sums_across and per_sm == 1)
    wanted = wanted or _has_short_waves(draft)
    if not wanted or size > MAX_CLUSTER_BLOCKS or geometry.period > 1 or obstacle_to_any_cluster(draft):
        return None
    return per_sm * clusters_at_once(draft.device, size)
