"""Workers with planted figures, and no torch."""

import os
import time

FUSED_US = {"adaln/dit_xl": 12.5, "adaln/dit_b_512": 200.0}


def build(name, device, force, gpu_lock):
    if name == "bias_gelu/gpt2":
        os._exit(3)


def warm_up(force, **_):
    return [{"taken": force, "text": "taken norm: layer_norm"}]


def measure(name, **_):
    if name == "bias_gelu/vit_large":
        time.sleep(600)
    errors = {"output 0": 0.001, "gradient of x": 0.002}
    stock = {
        "errors": errors,
        "rounds_us": [90.0, 100.0, 500.0],
        "peak_bytes": 100 << 20,
        "extra_bytes": 40 << 20,
    }
    errors = errors | {"gradient of x": float("nan")} if name == "adaln/dit_b_512" else errors
    fused = {
        "errors": errors,
        "rounds_us": [FUSED_US[name]],
        "peak_bytes": 102 << 20,
        "extra_bytes": 42 << 20,
    }
    found = {"card": "a fake card", "same_mask": None, "sides": {"stock": stock, "fused": fused}}
    return found | {"limit_rounds_us": [10.0], "has_liger": True}


def beside_liger(name, **_):
    if name == "adaln/dit_xl":
        raise RuntimeError("Liger does not compile")
    return {
        "rounds_us": [330.0],
        "fused_rounds_us": [220.0],
        "extra_bytes": 7 << 20,
        "distances": {"output 0": 0.5},
    }


def kernel_us(name, **_):
    if name == "adaln/dit_b_512":
        raise RuntimeError("no profiler")
    return {"stock": {"triton_red_0": 99.0}, "fused": {"region_kernel": 12.0}}
