"""Tuned winners: params that a sweep measured, which override the heuristic on the same card."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from heuristics import Device, Operand, Problem, ReductionParams, check
from heuristics.records import read_record
from schedulers.files import write_atomically
from schedulers.ir import saving
from schedulers.ir.fusion import Fusion
from schedulers.ir.graph import rebuilt
from schedulers.ir.value import Value, constant

FORMAT = "reduction-schedulers winners"
FORMAT_VERSION = 2
MAX_FILE_BYTES = 64 << 20  # tens of thousands of winners; anything larger is some other file


class Key(NamedTuple):
    """What a winner was measured on."""

    card: str
    problem: str
    fusion: str | None
    """As JSON. None for a winner from a file of version 1, which did not record it."""

    @staticmethod
    def of(card: str, fusion: Fusion, problem: Problem) -> "Key":
        by_name = sorted(problem.operands, key=lambda operand: operand.name)
        return Key(card, _described(problem, by_name), _as_json(fusion))

    @staticmethod
    def of_version_1(card: str, problem: Problem) -> "Key":
        """It names only the tensors that vary along a reduced axis, so several fusions can share it."""
        return Key(card, _described(problem, problem.tiled), None)


def _described(problem: Problem, operands: Iterable[Operand]) -> str:
    return f"{problem} " + " ".join(f"{o.name}:{o.dtype}{list(o.strides)}@{o.alignment}" for o in operands)


def _as_json(fusion: Fusion) -> str:
    return json.dumps(saving.to_data(Fusion(fusion.name, **rebuilt(fusion.outputs, _untyped))))


def _untyped(value: Value) -> Value | None:
    """Without what releases spell differently, so that a winner outlives them. None of it bars a schedule."""
    if value.op == "reverse":
        return -value.args[0]
    if value.op == "floating" or (value.op == "cast" and value.detail in ("float32", "float64")):
        return value.args[0]
    if value.op == "cast":
        return value.args[0].to(value.detail)
    return constant(float(value.detail)) if value.op == "constant" else None


class Winners:
    """Params by card, fusion and problem."""

    def __init__(self, entries: Iterable[tuple[Key, ReductionParams]] = ()) -> None:
        self.entries = dict(entries)

    def find(self, fusion: Fusion, problem: Problem, device: Device) -> ReductionParams | None:
        for key in (Key.of(device.name, fusion, problem), Key.of_version_1(device.name, problem)):
            if params := self.entries.get(key):
                with suppress(ValueError):  # a card of the same name with fewer SMs, say
                    check(problem, device, params)
                    return params
        return None

    def save(self, path: Path) -> None:
        """Adds to the winners that `path` already holds."""
        entries = (Winners.read(path).entries if path.exists() else {}) | self.entries
        fusions = list(dict.fromkeys(key.fusion for key in entries if key.fusion))
        numbers: dict[str | None, int] = {fusion: number for number, fusion in enumerate(fusions)}
        listed = [
            key._asdict() | {"fusion": numbers.get(key.fusion), "params": params.to_dict()}
            for key, params in entries.items()
        ]
        saved = {"format": FORMAT, "version": FORMAT_VERSION, "winners": listed}
        write_atomically(path, json.dumps(saved | {"fusions": list(map(json.loads, fusions))}, indent=1))

    @staticmethod
    def read(path: Path) -> "Winners":
        try:
            return Winners(_entries(read_record(path, MAX_FILE_BYTES)))
        except ValueError as error:
            raise ValueError(f"cannot read winners from {path}: {error}") from None


def _entries(saved: Any) -> Iterable[tuple[Key, ReductionParams]]:
    if (
        not isinstance(saved, dict)
        or saved.get("format") != FORMAT
        or not isinstance(saved.get("winners"), list)
    ):
        raise ValueError("it is not a file that `shmoo winners` wrote")
    if saved.get("version") not in (1, FORMAT_VERSION):
        raise ValueError(
            f"it has format version {saved.get('version')!r}, "
            f"and this release reads versions 1 to {FORMAT_VERSION}"
        )
    if not isinstance(stored := saved.get("fusions", []), list):
        raise ValueError("its fusions are not a list")
    # Built and written out again, so that a key outlives a change in how fusions are saved.
    fusions = [_as_json(saving.from_data(data)) for data in stored]
    for number, entry in enumerate(saved["winners"], 1):
        if not isinstance(entry, dict) or not all(isinstance(entry.get(k), str) for k in ("card", "problem")):
            raise ValueError(f"winner {number} lacks its card or problem")
        index = entry.get("fusion")
        if index is not None and (type(index) is not int or not 0 <= index < len(fusions)):
            raise ValueError(f"winner {number} names a fusion that the file lacks")
        key = Key(entry["card"], entry["problem"], None if index is None else fusions[index])
        yield key, ReductionParams.from_dict(entry.get("params", {}))
