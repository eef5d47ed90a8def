"""Repairs a proposal that breaks a legality rule, as one may under pins or on an unusual device.

Nothing here is about speed: rules for that belong in the regimes.
"""

from collections.abc import Callable, Iterable
from math import gcd

from heuristics.arithmetic import cdiv, powers_of_two
from heuristics.device import MAX_CLUSTER_BLOCKS, MAX_REGISTERS_PER_THREAD, MAX_WARPS_PER_BLOCK, WARP_SIZE
from heuristics.pick.draft import Breach, Draft
from heuristics.pick.facts import USUAL_REGISTER_LIMIT, WIDEST_OUTER_TILE
from heuristics.pick.residency import most_held_tiles
from heuristics.pick.splits import ranked_splits, waves_for


def solve(start: Draft, propose: Callable[[Draft], None]) -> Draft:
    """A whole, legal draft: the proposal itself, if it breaks no rule.

    Otherwise the latest field that a broken rule reads gets another value, and the regime proposes the
    fields after it again. If no value helps, the field before it is tried, and so on back to the first.
    """
    breaches: list[Breach] = []

    def complete(draft: Draft, repair: tuple[str, int, str] | None) -> tuple[Draft | None, set[str]]:
        """The whole draft; or None, and the fields that stood in its way.

        `repair` is a field, its new value and the reason. It stays, and only later fields may change here.
        """
        first_open = len(draft.reasons) + 1 if repair else len(draft.reasons)
        try:
            if repair:
                draft.choose(*repair)
            propose(draft)
            return draft, set()
        except Breach as error:
            breach = error
        breaches.append(breach)
        blamed = set(breach.rule.fields)
        for field in reversed(list(draft.reasons)[first_open:]):
            if field not in blamed:
                continue
            proposed = vars(draft.params)[field]
            for value in dict.fromkeys(_other_values(draft.rewound(field), field, proposed)):
                if value != proposed:
                    whole, more = complete(draft.rewound(field), (field, value, breach.as_reason(proposed)))
                    if whole:
                        return whole, set()
                    blamed |= more
        return None, blamed

    whole, _ = complete(start, None)
    if whole:
        return whole
    # Of the rules that involve a pin, the one that was broken nearest to a whole schedule explains most.
    raise max(breaches, key=lambda breach: (not breach.rule.fields.isdisjoint(start.pins), breach.settled))


def _other_values(draft: Draft, field: str, proposed: int) -> Iterable[int]:
    """What to try in place of a proposed value, the best first."""
    problem, geometry, vector = draft.problem, draft.geometry, draft.params.vectorize_factor
    match field:
        case "vectorize_factor":
            return _nearest_first(proposed, powers_of_two(1, 8))
        case "tile_width":
            widest = MAX_WARPS_PER_BLOCK * WARP_SIZE * vector if problem.fastest_dim else WIDEST_OUTER_TILE
            return _nearest_first(proposed, powers_of_two(vector, widest))
        case "row_fold":
            return [1, vector // gcd(problem.keep_size, vector)] if problem.foldable else []
        case "num_warps":
            return _nearest_first(proposed, powers_of_two(1, MAX_WARPS_PER_BLOCK))
        case "register_limit":
            return [USUAL_REGISTER_LIMIT, MAX_REGISTERS_PER_THREAD, 64, 32]
        case "grid_splits":
            # After the usual counts come the fewest blocks that hold the data, and the fewest of all.
            held = draft.pins.get("unroll_factor") or most_held_tiles(problem, draft.params)
            waves = waves_for(draft, geometry)
            in_waves = [waves.splits] if waves and draft.params.persistent else []
            largest = [MAX_CLUSTER_BLOCKS] * draft.params.clustered
            return [*in_waves, *ranked_splits(draft), cdiv(geometry.max_splits, held), *largest, 2, 1]
        case "entrances":
            return [1, geometry.tiles]
        case "unroll_factor":
            return [geometry.steps] if draft.params.persistent else reversed(powers_of_two(1, proposed))
        case "cooperative" | "reentrant" | "flip_grid":
            return [not proposed]
        case _:
            return [vars(draft.params)[field]]  # its default, which turns the feature off


def _nearest_first(wanted: int, values: Iterable[int]) -> list[int]:
    return sorted(values, key=lambda value: max(value / wanted, wanted / value))
