"""A product that a maximum or a variance reads has the same bits in all its uses."""

import re

import pytest
import torch

from heuristics import Device
from schedulers import Fusion, TensorSpec, plan, scalar, tensor
from tests.schedulers.support import randn

x, w, scale = tensor("x"), tensor("w"), scalar("scale")
TERMS = {"product": x * 0.3, "quotient": x / 3.3, "negated": -(x * 0.3), "sum": x * 0.3 + w * 0.7}
SCHEDULES = [{"persistent": True}, {"persistent": False, "cached_tiles": 0}]


@pytest.fixture(scope="module")
def compiled(in_compile_process):
    def sass(value, dtype="float32", **pins):
        fusion = Fusion("f", y=value)
        specs = {name: TensorSpec((64, 256), dtype) for name in fusion.inputs if name[0] != "_"}
        program = plan(fusion, specs, 1, device=Device.named("h100"), **pins)._program
        return in_compile_process("assembly:sass", code=program.code, phases=program.gpu_launches[0])

    return sass


@pytest.mark.parametrize(
    ("value", "pins"),
    [
        *((TERMS[name] - TERMS[name].amin(), SCHEDULES[n % 2]) for n, name in enumerate(TERMS)),
        (TERMS["product"].softmax(), SCHEDULES[1]),
        (TERMS["product"].logsumexp() - TERMS["product"].gather(1, 5), {}),
    ],
)
def test_no_multiply_add_takes_in_such_a_product(compiled, value, pins):
    uses = re.findall(r"(FFMA|FMUL)\S* ([^;]*0\.(?:30000|30303|69999)[^;]*);", compiled(value, **pins))
    assert uses
    assert [use for use in uses if use[0] == "FFMA" and not use[1].strip().endswith("RZ")] == []


def test_the_forms_that_the_interpreter_lacks_compile(compiled):
    whole, product = x.to("int64"), x * 0.3
    assert "DFMA" in compiled(product - product.amax() + whole**whole + 7 // whole, "float64")
    assert "E5M2" in compiled(x.to("float8_e5m2", saturate=False))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("pins", SCHEDULES, ids=str)
@pytest.mark.parametrize("name", TERMS)
def test_a_value_less_its_minimum_is_zero_there(name, pins, dtype):
    fusion = Fusion("f", y=TERMS[name] - TERMS[name].amin())
    tensors = {each: randn(256, 300, seed=n).to(dtype) for n, each in enumerate(fusion.inputs)}
    assert plan(fusion, tensors, 1, **pins).run(**tensors)["y"].amin(1).eq(0).all()


@pytest.mark.gpu
@pytest.mark.parametrize("pins", SCHEDULES, ids=str)
def test_a_softmax_of_huge_scaled_values_stays_finite(pins):
    data = randn(256, 300) * 1e12
    result = plan(Fusion("f", y=(x * scale).softmax()), {"x": data}, 1, **pins).run(x=data, scale=0.3)["y"]
    torch.testing.assert_close(result, (data * 0.3).softmax(1))


@pytest.mark.gpu
@pytest.mark.parametrize("pins", SCHEDULES, ids=str)
def test_a_constant_product_has_no_variance(pins):
    data, (var, mean) = randn(256, 1).expand(256, 300).contiguous() * 1e10, (x * 0.3).var_mean()
    results = plan(Fusion("f", var=var, y=x * 0.3 - mean), {"x": data}, 1, **pins).run(x=data)
    assert not any(result.any() for result in results.values())
