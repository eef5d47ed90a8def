"""Which of a model's calls could be a slice. Libraries do not mark their blocks, so structure must tell."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from torch import nn

from shmoo.backend_bench.zoo.fake_weights import Call
from shmoo.backend_bench.zoo.nested_tensors import tensors_in

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# Inception's largest block has ten convolutions, and NASNet's cell about thirty.
MOST_MATRICES = 32


def _matrices(module: nn.Module) -> int:
    """The weights of its convolutions and linear layers."""
    return sum(weight.dim() > 1 for weight in module.parameters())


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """A language model's layers are the members of its outermost lists."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            if _matrices(child) > 1:
                yield child
        else:
            yield from layers_of(child)


def _all_calls(call: Call) -> Iterator[Call]:
    for inner in call.inner:
        yield inner
        yield from _all_calls(inner)


def single_layers(root: Call) -> list[list[Call]]:
    """The first layer of each kind. A later one may take what an earlier one gave, such as a bias."""
    layers, kinds = set(layers_of(root.module)), dict[object, list[Call]]()
    for call in _all_calls(root):
        if call.module in layers and call.is_finished:
            weights = tuple((name, weight.shape) for name, weight in call.module.named_parameters())
            kinds.setdefault((weights, len(tensors_in(call.arguments))), [call])
    return list(kinds.values())


def _is_stage(module: nn.Module) -> bool:
    """Whether it holds blocks, as opposed to being one."""
    if type(module) in CONTAINERS or _matrices(module) > MOST_MATRICES:
        return True
    return any(
        count > 1
        for part in module.modules()
        if isinstance(part, CONTAINERS)
        for count in Counter(type(child) for child in part.children() if _matrices(child) > 1).values()
    )


def _in_a_row(call: Call) -> Iterator[Call]:
    """The blocks, and the layers between them, in the order of running."""
    for inner in call.inner:
        if inner.inner and _is_stage(inner.module):
            yield from _in_a_row(inner)
        elif inner.is_finished:
            yield inner


def _follows(earlier: Call, later: Call) -> bool:
    return any(made is taken for made in earlier.result for taken in tensors_in(later.arguments))


def neighbours(root: Call, is_whole: bool) -> list[list[Call]]:
    """Pairs of blocks of which one feeds the other, with the layers between. Else the next best thing."""
    row = list(_in_a_row(root))
    places = [place for place, call in enumerate(row) if _matrices(call.module)]
    uses = Counter(type(module) for module in root.module.modules())

    def is_block(call: Call) -> bool:
        """A stem or a head occurs only once."""
        return _matrices(call.module) > 1 and uses[type(call.module)] > 1

    pairs, plain = [], []
    for first, second in pairwise(places):
        if all(_follows(*pair) for pair in pairwise(row[first : second + 1])):
            if is_block(row[first]) and is_block(row[second]):
                pairs.append(row[first : second + 1])
            # A bare convolution is a block only with the norm and the activation after it.
            while second + 1 < len(row) and second + 1 not in places and _follows(*row[second : second + 2]):
                second += 1
            plain.append(row[first : second + 1])
    singles = [[call] for call in row if is_block(call)]
    # A model that stopped early may have shown only its stem.
    return pairs or (singles or plain if is_whole else [])


def found_again(root: Call, calls: list[Call]) -> list[Call]:
    """The same calls in another run. Empty if it did not get through them."""
    finished = {call.key: call for call in _all_calls(root) if call.is_finished}
    return [finished[call.key] for call in calls] if all(call.key in finished for call in calls) else []
