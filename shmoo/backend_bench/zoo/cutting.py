"""From a draw to a slice: choose a model, its blocks, and sizes that fit."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import torch

from heuristics.arithmetic import cdiv, ceil_pow2
from shmoo.backend_bench.zoo import blocks, libraries
from shmoo.backend_bench.zoo.drawing import TRANSFORMERS, Draw
from shmoo.backend_bench.zoo.fake_weights import Call, Sketch, TooManyOps, Weightless
from shmoo.backend_bench.zoo.nested_tensors import hides_tensors, leaves

# Sixteen workers share a card. These bound a slice's weights, and all the tensors that its ops give in eager.
MOST_WEIGHTS, MOST_MADE_BYTES = 1 << 29, 4 << 30
# If so many of a family's models fail, the rest would too.
MOST_TRIED_MODELS = 3
# Some models number their positions from after the padding token's.
RESERVED_POSITIONS = 2
# Layers that loop over the sequence get a shorter one, in steps of this factor.
SHORTENING, SHORTEST_LENGTH = 4, 8


@dataclass(frozen=True)
class Cut:
    draw: Draw
    model: str
    runs: list[list[Call]]
    """The slice's calls at its size and, with dynamic shapes, at a second size."""
    sizes: list[tuple[int, int]]
    """The batch and the length of each run."""
    notes: list[str]

    @property
    def weights(self) -> int:
        return sum(weight.numel() for call in self.runs[0] for weight in call.module.parameters())

    def described(self) -> dict[str, Any]:
        is_text = self.draw.library == TRANSFORMERS
        return {
            "model": self.model,
            "blocks": {call.path: type(call.module).__name__ for call in self.runs[0]},
            "sizes": [list(size if is_text else size[:1]) for size in self.sizes],
            "weights": self.weights,
            "notes": self.notes,
        }


@lru_cache(1)
def cut(draw: Draw) -> Cut:
    """Raises the first failure if no model of the family can be built and sliced."""
    names, failures = libraries.models(draw), []
    if draw.model is not None and draw.model not in names:
        raise ValueError(f"{draw.name} has no model {draw.model}: choose one of {', '.join(names)}")
    for name in [draw.model] if draw.model else draw.shuffled("model", names)[:MOST_TRIED_MODELS]:
        # A config may name layers by their numbers, and then it needs them all.
        for shallow in (True, False) if draw.library == TRANSFORMERS else (False,):
            try:
                return _with_few_experts(draw, name, shallow)
            except Exception as error:
                failures.append(error)
    raise failures[0]


def _with_few_experts(draw: Draw, name: str, shallow: bool) -> Cut:
    whole = _cut_model(draw, name, shallow, 1)
    if draw.library != TRANSFORMERS or whole.weights <= MOST_WEIGHTS:
        return whole
    lean = _cut_model(draw, name, shallow, 1 / ceil_pow2(cdiv(whole.weights, MOST_WEIGHTS)))
    if lean.weights < whole.weights:
        lean.notes.append("it has fewer experts, to fit in memory")
    return lean


def _cut_model(draw: Draw, name: str, shallow: bool, expert_share: float) -> Cut:
    torch.manual_seed(draw.seed)
    with Weightless():
        built = libraries.build(draw, name, shallow, expert_share)
    sketch, failures = Sketch(built.model, draw), []
    limits = (built.longest, built.longest - RESERVED_POSITIONS) if built.longest else (draw.length,)
    for inputs, length in product(built.inputs, dict.fromkeys(min(draw.length, limit) for limit in limits)):
        try:
            return _cut_sketch(draw, name, sketch, inputs, length)
        except Exception as error:
            failures.append(error)
    raise failures[0]


def _cut_sketch(draw: Draw, name: str, sketch: Sketch, inputs: libraries.Inputs, length: int) -> Cut:
    is_text, batch, notes = draw.library == TRANSFORMERS, draw.batch, []
    layers = set(blocks.layers_of(sketch.model)) if is_text else set()
    while True:
        try:
            root, failure = sketch.run(inputs(batch, length), layers if length > SHORTEST_LENGTH else ())
            break
        except TooManyOps:
            batch, length = batch * SHORTENING, max(SHORTEST_LENGTH, length // SHORTENING)
            notes = ["its sequence is short, since a layer loops over it"]
    choices = blocks.single_layers(root) if is_text else blocks.neighbours(root, is_whole=failure is None)
    if not choices:
        raise failure or ValueError("it has no blocks in a row")
    calls = _chosen(draw, choices)
    if hidden := [leaf for call in calls for leaf in leaves(call.arguments) if hides_tensors(leaf)]:
        raise ValueError(f"its blocks take tensors inside a {type(hidden[0]).__name__}")

    def again(batch: int, length: int) -> list[Call]:
        root, failure = sketch.run(inputs(batch, length), (), until=calls[-1].key)
        if found := blocks.found_again(root, calls):
            return found
        raise failure or ValueError("it calls other blocks at another size")

    # Dynamo takes a size of 1 for a constant.
    fewest = 2 if draw.shapes == "dynamic" else 1
    if (share := MOST_MADE_BYTES / max(1, sum(call.made_bytes for call in calls))) < 1 and batch > fewest:
        batch = max(fewest, int(batch * share))
        calls = again(batch, length)
    if draw.shapes == "static":
        return Cut(draw, name, [calls], [(batch, length)], notes)
    other = (batch + 1 if batch < 4 else batch * 3 // 4, max(2, length * 3 // 4 + 1))
    return Cut(draw, name, [calls, again(*other)], [(batch, length), other], notes)


def _chosen(draw: Draw, choices: list[list[Call]]) -> list[Call]:
    if draw.block is None:
        return draw.shuffled("block", choices)[0]
    starts = {calls[0].path: calls for calls in reversed(choices)}
    if draw.block not in starts:
        raise ValueError(f"no slice starts at {draw.block}: choose one of {', '.join(reversed(starts))}")
    return starts[draw.block]
