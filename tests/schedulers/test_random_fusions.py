"""Any typed fusion, on any strides and under any legal params, gives the float64 result."""

import json
import math
from itertools import islice
from random import Random

import pytest
import torch

from heuristics import schedule
from schedulers import Fusion, index, rand, scalar, tensor, where
from schedulers.ir import saving
from shmoo.measure import reference
from tests.conftest import DEVICE
from tests.schedulers.fusions import plan_as_written
from tests.schedulers.support import CARD, assert_close
from tests.schedulers.test_random_params import EXAMPLES, quick_params
from tests.strategies import random_params

FLOATS = [torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
SCALARS = {"s": 0.25, "seed": 2**40 + 3}


def random_fusion(random, shape, dims, sets):
    """Floats are compared and rounded only as they were loaded, where fp32 and fp64 must agree."""
    loaded, axis = [tensor(name) for name in "abc"], random.randrange(len(shape))
    floats, integers, bools = [*loaded], [tensor("i"), index(axis)], [tensor("m")]
    f, i, b, given = (lambda pool=pool: random.choice(pool) for pool in (floats, integers, bools, loaded))
    along = random.choice(dims)
    steps = [
        (floats, lambda: floats[-1] + f()),
        (floats, lambda: floats[-1] * f().sigmoid()),
        (floats, lambda: floats[-1].maximum(f()) - scalar("s")),
        (floats, lambda: floats[-1] - f().mean()),
        (floats, lambda: floats[-1] / (f().var_mean()[0] + 1)),
        (floats, lambda: floats[-1].amin() + f().logsumexp()),
        (floats, lambda: floats[-1].softmax() + f()),
        (floats, lambda: ((floats[-1] - floats[-1].mean()) ** 2).mean().tanh() + f()),
        (floats, lambda: (floats[-1] - floats[-1].amax()).exp().sum().log1p() * f()),
        (floats, lambda: where(b(), floats[-1], i() % 5)),
        (floats, lambda: (given() * 2).to(random.choice(["bfloat16", "float8_e5m2"])) + floats[-1]),
        (floats, lambda: (floats[-1].sin() * 0.1 + 1).prod() + given().roll(random.randint(-3, 3), along)),
        (floats, lambda: (given() - given().amax()).gather(along, i() % shape[along]) + floats[-1]),
        (floats, lambda: floats[-1] * rand(scalar("seed", integer=True), index(*range(len(shape))))),
        (integers, lambda: i() * 3 - i().sum()),
        (integers, lambda: (i() // 3).maximum(i().amin()) + b().to("int32")),
        (integers, lambda: given().argmax() + (given() * 4).floor().to("int64")),
        (integers, lambda: (i() ^ 5) + b().sum()),
        (bools, lambda: (given() > 0.5) & ~b()),
        (bools, lambda: i().ne(i()).any() | b().all() ^ b()),
    ]
    for _ in range(random.randint(1, 5)):
        pool, step = random.choice(steps)
        pool.append(step())
    outputs = {"y": floats[-1], "z": f() + loaded[0].amax() * random.choice([0.5, loaded[0]])}
    extras = {"first": loaded[0].argmax(), "count": integers[-1], "flag": bools[-1], "added": loaded[0] + f()}
    outputs |= {name: value for name, value in extras.items() if random.random() < 0.35}
    for number in range(1, sets + 1):
        term = random.choice([f(), f(), i(), f().amax()])
        outputs[f"total{number}"] = term.sum(axis_set=number) * random.choice([1, 3])
    return Fusion("random", **outputs)


def random_tensor(random, shape, dtype, whole):
    own = [n if whole or random.random() < 0.7 else 1 for n in shape]
    order = list(range(len(shape))) if random.random() < 0.7 else random.sample(range(len(shape)), len(shape))
    data = torch.randn(
        [own[axis] for axis in order], generator=torch.Generator().manual_seed(random.getrandbits(30))
    )
    data = data > 0 if dtype == torch.bool else data if dtype.is_floating_point else (data * 20).long()
    return data.to(dtype).to(DEVICE).permute([order.index(axis) for axis in range(len(shape))])


def random_plan(seed, choose=quick_params):
    """A plan with random params, and its tensors."""
    random, shape = Random(seed), [1000]
    while math.prod(shape) > 700:
        shape = [random.choice([1, 2, 3, 4, 6, 8, 13, 16, 37]) for _ in range(random.randint(1, 4))]
    axes = range(len(shape))
    dims, *sets = (
        tuple(sorted(random.sample(axes, random.randint(1, len(axes)))))
        for _ in range(random.choice([1, 1, 2, 2, 3]))
    )
    dims = random.choice([dims, (axes[-1],)])
    fusion = saving.from_data(
        json.loads(json.dumps(saving.to_data(random_fusion(random, shape, dims, len(sets)))))
    )
    types = dict.fromkeys("abc", FLOATS) | {"i": INTEGERS, "m": [torch.bool]}
    tensors = {
        name: random_tensor(
            random,
            shape,
            random.choice(dtypes),
            whole=name == "a" or "gather" in {v.op for v in fusion.values},
        )
        for name, dtypes in types.items()
        if name in fusion.inputs
    }
    options = {"second_dims": sets or None, "device": CARD}
    params = choose(random, plan_as_written(fusion, tensors, dims, **options).problem, CARD)
    return plan_as_written(fusion, tensors, dims, params=params, **options), tensors


def check(seed, choose=quick_params):
    planned, tensors = random_plan(seed, choose)
    scalars = {name: number for name, number in SCALARS.items() if name in planned.fusion.scalars}
    results = planned.run(**tensors, **scalars)
    expected = {
        name: torch.empty(t.shape, dtype=torch.float64 if t.is_floating_point() else t.dtype)
        for name, t in results.items()
    }
    inputs = {name: t.cpu() for name, t in tensors.items()}
    reference.fill(expected, planned.fusion, (planned.dims, *planned.second_dims), inputs, scalars)
    for name, result in results.items():
        if result.is_floating_point():
            narrow = torch.float32 if result.dtype == torch.float64 else result.dtype
            assert_close(result.cpu(), expected[name].to(result.dtype), narrow, slack=2)
        else:
            assert torch.equal(result.cpu(), expected[name]), name
    return planned.params


@pytest.mark.parametrize("seed", range(2 * EXAMPLES))
def test_any_fusion_over_any_sets_of_axes_under_any_params(seed):
    check(seed)


def staged_if_legal(random, problem, device):
    try:
        return random_params(random, problem, device, staged=True)
    except ValueError:
        return quick_params(random, problem, device)


@pytest.mark.parametrize("batch", [0, *(pytest.param(n, marks=pytest.mark.gpu) for n in range(1, 7))])
def test_any_fusion_with_its_rows_staged(batch):
    staged = (check(seed, staged_if_legal).staged for seed in range(2000 + 100 * batch, 2100 + 100 * batch))
    assert len(list(islice(filter(None, staged), 5))) == 5


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(1000, 1000 + 4 * EXAMPLES))
def test_the_same_on_a_gpu(seed):
    check(seed)


@pytest.mark.parametrize("seed", [2412, 2471])
def test_a_pinned_tile_may_be_narrower_than_the_widest_vector(seed):
    def pinned(random, problem, device):
        return schedule(problem, device, tile_width=1, grid_splits=3, staged=False)

    assert check(seed, pinned).vectorize_factor == 1
