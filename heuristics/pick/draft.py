"""A schedule in the making, to which a regime's function adds one field after another."""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

from heuristics.device import Device
from heuristics.model.geometry import Geometry
from heuristics.model.legality import RULES, Rule
from heuristics.params import ReductionParams, varied
from heuristics.problem import Problem

Value = TypeVar("Value", bound=int)

# How the data is read, which is settled before the regime.
VIEW_FIELDS = ("grouped", "peeled", "staged")
_FIRST = ["fastest_dim", *VIEW_FIELDS, "realigned"]
_TILE = ["vectorize_factor", "tile_width", "row_fold", "num_warps", "rows_per_thread", "register_limit"]
_GRID = ["grid_splits", "cooperative", "exchange_hops", "reentrant", "entrances", "flip_grid", "clustered"]
_RESIDENCY = ["persistent", "unroll_factor", "cached_tiles", "num_stages", "shared_tiles"]
CHOICE_ORDER = [*_FIRST, *_TILE, *_GRID, *_RESIDENCY, "finishes_sums"]

PINNED = "pinned by the caller"
_DEFAULTS = ReductionParams(fastest_dim=False)


class Breach(Exception):
    """The fields that are settled so far break a legality rule."""

    def __init__(self, rule: Rule, cause: str, settled: int) -> None:
        self.rule, self.cause, self.settled = rule, cause, settled

    def __str__(self) -> str:
        return self.rule.naming(self.cause)

    def as_reason(self, proposed: int) -> str:
        """For the value that takes the place of `proposed`."""
        return f"{proposed} was proposed, but then {self}"


class Draft:
    """A field is settled once it is pinned or chosen. Until then, `params` has its default.

    Fields are chosen in `CHOICE_ORDER`. A regime chooses all but the first five and the last.
    """

    def __init__(
        self, problem: Problem, device: Device, pins: Mapping[str, Any], view: Mapping[str, tuple[bool, str]]
    ) -> None:
        """`view` has `grouped`, `peeled` and `staged`, with reasons. All other choices depend on them."""
        self.device, self.pins = device, pins
        values = {field: value for field, (value, _) in view.items()}
        reasons = {field: reason for field, (_, reason) in view.items()}
        self.params = varied(_DEFAULTS, {"fastest_dim": problem.fastest_dim, **values, **pins})
        self.geometry = Geometry(problem, self.params)
        self.problem = self.geometry.problem  # the grouped or peeled view
        axis = "the innermost axis is reduced" if problem.fastest_dim else "the innermost axis is kept"
        reasons["realigned"] = "only batch invariance is worth its two loads for each vector"
        self.reasons = {"fastest_dim": axis, **reasons, **dict.fromkeys(pins, PINNED)}
        self._rules = _rules_by_last_field(frozenset(pins))
        self._earlier: dict[str, Geometry] = {}  # as it was before each field was chosen

    def choose(self, field: str, value: Value, reason: str) -> Value:
        """Settle a field, and return its value. One that is settled already, as by a pin, stays as it is.

        A value that breaks a rule raises a `Breach`, so the code that follows sees only legal values.
        """
        current: Value = vars(self.params)[field]
        if field in self.reasons:
            return current
        self.reasons[field], self._earlier[field] = reason, self.geometry
        if value != current:
            self.geometry = self.geometry.varied(**{field: value})
            self.params = self.geometry.params
        if self._rules[field]:
            self._check(field)
        return value

    def is_settled(self, field: str) -> bool:
        return field in self.reasons

    def check_pins(self) -> None:
        """Raise a `Breach` if the pins break a rule by themselves."""
        self._check(None)

    def rewound(self, field: str) -> "Draft":
        """A copy from just before `field` was chosen."""
        settled = list(self.reasons)
        reasons = {name: self.reasons[name] for name in settled[: settled.index(field)]}
        geometry = self._earlier[field]
        return varied(
            self, {"geometry": geometry, "params": geometry.params, "reasons": reasons, "_earlier": {}}
        )

    def _check(self, field: str | None) -> None:
        problem, device, params, geometry = self.problem, self.device, self.params, self.geometry
        for rule in self._rules[field]:
            if cause := rule.test(problem, device, params, geometry):
                raise Breach(rule, cause, len(self.reasons))


@cache
def _rules_by_last_field(pinned: frozenset[str]) -> dict[str | None, list[Rule]]:
    """A rule is checked as soon as the last field that it reads is settled: under None, if all are pinned."""
    order = [field for field in CHOICE_ORDER if field not in {*_FIRST, *pinned}]
    rules: dict[str | None, list[Rule]] = {field: [] for field in [None, *order]}
    for rule in RULES:
        rules[next((field for field in reversed(order) if field in rule.fields), None)].append(rule)
    return rules
