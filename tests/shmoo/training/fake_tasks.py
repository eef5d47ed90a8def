"""Workers with planted figures, and no torch. They log when they hold the GPU."""

import os
import time
from pathlib import Path

STEP_MS = {"fast": 5.0, "even": 20.0}
state = {}


def _on_gpu(what):
    with Path(os.environ["TRAINING_LOG"]).open("a", buffering=1) as log:
        print("start", what, state["model"], state["side"], file=log)
        time.sleep(0.005)
        print("end", file=log)


def build(recipe, side):
    state.update(model=recipe["model"], side=side)
    if (recipe["model"], side) == ("crashing", "fused"):
        os._exit(3)
    if recipe["model"] == "hanging":
        time.sleep(600)
    return [{"taken": True, "op": "batch_norm", "fused": ["relu"], "reason": ""}] * 2


def build_kernels(recipe):
    raise MemoryError


def load(recipe):
    state.update(model=recipe["model"], side="reference")


def reference(path):
    _on_gpu("prepare")
    return {"losses": [7.0, 6.0], "card": "a fake card"}


def warm_up():
    _on_gpu("prepare")


def train(path):
    fused = state["side"] == "fused"
    losses = [7.0, float("nan") if state["model"] == "even" else 6.5 if fused else 6.25]
    return {"peak_bytes": (102 if fused else 100) << 20, "errors": {"outputs": 0.01}, "losses": losses}


def step_ms(steps):
    _on_gpu("time")
    return STEP_MS[state["model"]] if state["side"] == "fused" else 20.0


def kernel_ms():
    if state["model"] == "even":
        raise RuntimeError("no profiler")
    return {"a_kernel": 1.5}
