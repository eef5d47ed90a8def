"""Whether the blocks that share a result should be a cluster, whose exchange never leaves the SMs."""

from heuristics.device import MAX_CLUSTER_BLOCKS, Device
from heuristics.model.geometry import Geometry
from heuristics.model.resources import resident_blocks
from heuristics.pick.draft import Draft

# A cluster's blocks run on different SMs of one GPC, which is a set of about this many.
GPC_SMS = 16
# Some GPCs have a pair of SMs more or fewer, so only this share of all SMs is in such a set.
WHOLE_GPC_SHARE = 0.91


def clusters_at_once(device: Device, size: int) -> int:
    """Of `size` blocks each, with an SM for every block. Where SMs are shared, clusters are slower."""
    if size == 2:  # SMs come in pairs
        return device.sm_count // 2
    return int(device.sm_count * WHOLE_GPC_SHARE / GPC_SMS * (GPC_SMS // size))


def obstacle_to_clusters(draft: Draft) -> str | None:
    """Of any size, whatever the tile."""
    pins = draft.pins
    if not draft.device.has_clusters or not draft.device.cooperative_launch:
        return "this device has no clusters"
    needed = {"clustered": True, "cooperative": True, "exchange_hops": 1, "flip_grid": True, "row_fold": 1}
    others = [field for field, value in needed.items() if pins.get(field, value) != value]
    return f"{others[0]} is pinned" if others else None


def obstacle_to_cluster(draft: Draft, geometry: Geometry) -> str | None:
    """For this tile and its splits, however many entrances there are."""
    p = geometry.params
    if not p.cooperative:
        return "no block waits for another"
    if obstacle := obstacle_to_clusters(draft):
        return obstacle
    if p.row_fold * geometry.reach > 1:
        return "a result's partials come from several tiles"
    if p.grid_splits > MAX_CLUSTER_BLOCKS:
        return f"a cluster has at most {MAX_CLUSTER_BLOCKS} blocks"
    return None if p.exchange_hops == 1 else "blocks do not read each other's partials themselves"


def obstacle_to_clustered_grid(draft: Draft, geometry: Geometry) -> str | None:
    if obstacle := obstacle_to_cluster(draft, geometry):
        return obstacle
    most = clusters_at_once(draft.device, geometry.params.grid_splits)
    if geometry.groups > most and not draft.pins.get("clustered"):
        return f"the grid would have {geometry.groups} clusters, and about {most} get SMs of their own"
    return None


def clusters_in_a_wave(draft: Draft, geometry: Geometry, size: int) -> int | None:
    """None unless waves should be clusters, which leave some SMs idle.

    They are worth it for a block with running sums. It has its SM to itself, so none works while it waits.
    """
    per_sm = resident_blocks(draft.device, geometry.params) // draft.device.sm_count
    wanted = draft.pins.get("clustered") or (draft.problem.sums_across and per_sm == 1)
    if not wanted or size > MAX_CLUSTER_BLOCKS or geometry.period > 1 or obstacle_to_clusters(draft):
        return None
    return per_sm * clusters_at_once(draft.device, size)
