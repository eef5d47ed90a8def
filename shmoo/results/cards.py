"""The cards in the results, which store only a name: their `Device`, and what to call them."""

from collections.abc import Iterable

from heuristics import Device
from heuristics.device import built_in_like
from shmoo.results.row import Environment


def device_of(card: str) -> Device:
    if device := built_in_like(card):
        return device
    raise ValueError(f"no built-in device matches the card {card!r}: describe it with device=")


def card_names(environments: Iterable[Environment]) -> dict[Environment, str]:
    """The card, and whatever else tells these apart."""
    distinct = set(environments)
    names = {}
    for environment in distinct:
        alike = [other._asdict() for other in distinct if other.card == environment.card]
        details = [f"{k} {v}" for k, v in environment._asdict().items() if any(o[k] != v for o in alike)]
        names[environment] = ", ".join([environment.card, *details])
    return names
