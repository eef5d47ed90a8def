"""Workers with planted figures, and no torch. They log when they hold the GPU."""

import os
import time
from pathlib import Path

STEP_MS = {"fast": 5.0, "even": 20.0, "syncing": 10.0}
state = {}


def _on_gpu(what):
    with Path(os.environ["TRAINING_LOG"]).open("a", buffering=1) as log:
        print("start", what, state["model"], state["side"], file=log)
        time.sleep(0.005)
        print("end", file=log)


def build(recipe, side, gpu_lock):
    state.update(model=recipe["model"], side=side, check=recipe["check"], captured=False)
    if (recipe["model"], side) == ("crashing", "fused"):
        os._exit(3)
    if recipe["model"] == "hanging":
        time.sleep(600)


def reference(recipe, path):
    if recipe["model"] == "fast" and not Path(path).exists():
        Path(path).touch()
        raise MemoryError
    return [7.0, 6.0]


def warm_up(alone):
    if state["model"] == "even" and not alone:
        return None
    fused = state["side"] == "fused"
    losses = [7.0, float("nan") if state["model"] == "even" else 6.5 if fused else 6.25] * state["check"]
    decisions = [{"taken": True, "op": "batch_norm", "fused": ["relu"], "reason": ""}] * 2
    return {
        "losses": losses,
        "compile_seconds": 40 + 10 * fused,
        "decisions": decisions,
        "card": "a fake card",
    }


def capture():
    if state["model"] == "syncing":
        raise RuntimeError("operation not permitted when stream is capturing")
    state["captured"] = True
    return (102 if state["side"] == "fused" else 100) << 20


def errors(path):
    return {"outputs": 0.015 if state["side"] == "fused" else 0.01}


def step_ms():
    _on_gpu("time")
    if state["model"] == "even" and not state.setdefault("has_drifted", False):
        state["has_drifted"] = True
        return 35.0
    return (STEP_MS[state["model"]] if state["side"] == "fused" else 20.0) + 10 * (not state["captured"])


def kernel_ms():
    if state["model"] == "even":
        raise RuntimeError("no profiler")
    return {"a_kernel": 1.5, "triton_poi_0": 0.5}
