"""A schedule that was picked for one size, on a problem of another. Only its grid changes."""

from heuristics.device import MAX_GRID_Y, Device
from heuristics.model.geometry import Geometry
from heuristics.model.legality import check
from heuristics.params import ReductionParams, varied
from heuristics.pick.draft import Draft
from heuristics.pick.exchange import fewest_entrances
from heuristics.problem import Problem


def refitted(problem: Problem, device: Device, params: ReductionParams) -> ReductionParams:
    """It adds up each result in the same order. Raises ValueError if it cannot run this problem."""
    geometry = Geometry(problem, params)
    if geometry.partials == 1:  # a lone group may lie in one tile, where the next would reach into two
        params = varied(params, {"cooperative": False, "exchange_hops": 0})
    if params.reentrant:
        draft = Draft(problem, device, vars(params), {})
        params = varied(params, {"entrances": fewest_entrances(draft, draft.geometry)})
    elif params.flip_grid and geometry.tiles > MAX_GRID_Y:
        params = varied(params, {"flip_grid": False})
    check(problem, device, params)
    return params


def looping(problem: Problem, params: ReductionParams) -> ReductionParams:
    """With the loop over output tiles wherever more results than these might need it."""
    only_resident = (params.cooperative and params.row_fold == 1) or problem.sums_across
    return varied(params, {"reentrant": params.reentrant or only_resident})
