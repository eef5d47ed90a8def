"""Norms that are fused with an activation or a residual, and so do more with each element."""

import re

from heuristics import Device
from heuristics.model.resources import LATE_TILES
from schedulers import Fusion, TensorSpec, plan, tensor, where

H100 = Device.named("h100")
x, dy, mean, rstd, weight, bias = map(tensor, ("x", "dy", "mean", "rstd", "weight", "bias"))
NORMED = (x - mean) * rstd
PASSED = where(NORMED * weight + bias <= 0, 0, dy)
RELU_GRADIENT = Fusion("gradient", y=(PASSED - PASSED.mean() - NORMED * (PASSED * NORMED).mean()) * weight)
RESIDUAL = Fusion("residual", y=x - x.mean() + dy)


def over_columns(fusion, rows, columns):
    full, each = TensorSpec((rows, columns), "bfloat16"), TensorSpec((1, columns), "float32")
    return plan(
        fusion, {name: full if name in ("x", "dy") else each for name in fusion.inputs}, 0, device=H100
    )


def test_a_gradient_through_a_relu_asks_for_all_its_tiles_before_it_uses_one(in_compile_process):
    picked = over_columns(RELU_GRADIENT, 3136, 512)
    assert picked.params.held_tiles >= 12
    arguments = {"code": picked._program.code, "phases": picked._program.gpu_launches[0]}
    assert in_compile_process("tile_accesses:loads_after_first_comparison", **arguments) == 0


def test_a_large_gradient_through_a_relu_has_wide_loads_and_16_warps_on_each_sm():
    for shape in [(12_544, 512), (14_450, 384), (100_352, 256)]:
        params = over_columns(RELU_GRADIENT, *shape).params
        assert (params.vectorize_factor, params.register_limit) == (8, 128)


def test_a_residual_loads_further_ahead_only_where_registers_are_left():
    def ahead(rows):
        source = over_columns(RESIDUAL, rows, 256).source
        return int(
            re.search(r"dy_held = \(\)\s+(?:\w+ = \(\)\s+)*for u in tl.static_range\((\d+)\)", source)[1]
        )

    assert ahead(6272) > LATE_TILES
    assert ahead(32_000) == LATE_TILES
