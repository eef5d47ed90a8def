"""Sizes that keep changing share a few kernels."""

from random import Random
from statistics import geometric_mean

import pytest

from heuristics import Device, check, predicted_us
from schedulers import Fusion, TensorSpec, formulas, index, plan, tensor, where
from schedulers.planning import preferences
from schedulers.planning.few_kernels import FewKernels
from schedulers.planning.tuned import Key, Winners
from schedulers.runtime.launch import Launcher
from tests.schedulers.support import CARD, assert_close, randn

H100 = Device.named("h100")
x, target = tensor("x"), tensor("target")
FUSIONS = {
    "softmax": formulas.softmax("softmax"),
    "norm_backward": formulas.norm_backward(formulas.Norm("layer_norm")),
    "loss": Fusion("loss", loss=(x.logsumexp() - x.gather(1, target)).sum(axis_set=1)),
    "loss_backward": Fusion("gradient", dx=(x - tensor("mean")).exp() - where(index(1).eq(target), 1.0, 0.0)),
}


def planned(name, rows, length, device=H100, **pins):
    fusion, full, each = (
        FUSIONS[name],
        TensorSpec((rows, length), "bfloat16"),
        TensorSpec((rows, 1), "float32"),
    )
    tensors = {"x": full, "dy": full, "mean": each, "rstd": each, "weight": TensorSpec((length,), "float32")}
    tensors["target"] = TensorSpec((rows, 1), "int64")
    used = {name: tensors[name] for name in fusion.inputs if name in tensors}
    return plan(fusion, used, 1, second_dims=0 if fusion.summed else None, device=device, **pins)


def kernels_of(program):
    return {(step.code, phases) for step in program.chain for phases in step.gpu_launches}


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("softmax", lambda random: (8192, random.randint(16, 4096))),
        ("softmax", lambda random: (32 * (length := 8 * random.randint(2, 512)), length)),
        ("norm_backward", lambda random: (random.randint(2, 16_384), 768)),
        ("loss", lambda random: (random.randint(2, 8192), 50_257)),
        ("loss_backward", lambda random: (2048, random.randint(1000, 150_000))),
    ],
)
def test_random_sizes_share_eight_kernels(name, size):
    random, few, kernels, slowdowns = Random(0), FewKernels(), set(), []
    for _ in range(100):
        own = planned(name, *size(random))
        params, program = few.choose(own)
        check(own.problem, H100, params)
        kernels |= kernels_of(program)
        slowdowns.append(predicted_us(own.problem, H100, params) / own.predicted_us)
    assert len(kernels) <= 8
    assert geometric_mean(slowdowns) < 1.2


def test_the_first_size_gets_the_kernels_that_were_compiled_ahead():
    own = planned("norm_backward", 1000, 768)
    assert FewKernels().choose(own) == (own.params, own._program)


def test_a_shared_kernel_gives_each_size_its_results():
    few, kernels = FewKernels(), set()
    for rows, length in [(5, 200), (6, 131), (3, 190), (9, 177), (4, 140)]:
        data = randn(rows, length).bfloat16()
        _, program = few.choose(planned("softmax", rows, length, CARD))
        Launcher(program, data.device)({"x": data, "y": (result := data.new_empty(data.shape))}, {})
        assert_close(result, data.double().softmax(1))
        kernels |= kernels_of(program)
    assert len(kernels) < 5


def test_winners_and_batch_invariant_picks_stay(monkeypatch):
    few, tuned = FewKernels(), planned("softmax", 4096, 1000, num_warps=1)
    few.choose(planned("softmax", 4096, 1024))
    invariant = planned("softmax", 4096, 520, batch_invariant=True, num_warps=2)
    assert few.choose(invariant)[0] == invariant.params
    winners = Winners([(Key.of(H100.name, tuned.fusion, tuned.problem), tuned.params)])
    monkeypatch.setattr(preferences, "_current", preferences.Preferences(winners))
    assert few.choose(planned("softmax", 4096, 1000))[0] == tuned.params
