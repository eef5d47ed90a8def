"""Whether `capture` with CUDA hidden gives the plans that really run, for ten zoo slices. Needs a GPU.

python benchmarks/captured_plans.py [PROCESSES]
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

import schedulers
from schedulers.fuser.lower import site
from shmoo.backend_bench.zoo.drawing import draw
from shmoo.backend_bench.zoo.slice_module import BuiltSlice
from shmoo.backend_bench.zoo.stepping import Step
from shmoo.backend_bench.zoo.tasks import cut_of

FAMILIES = """timm/resnet transformers/llama timm/convnext transformers/gpt2 timm/efficientnet
    transformers/qwen3 timm/vision_transformer transformers/gemma2 timm/swin_transformer
    timm/regnet""".split()  # noqa: SIM905
SEED, FIXED = 0, {"mode": "training", "shapes": "static"}

Plans = dict[str, str]
"""For each kernel's maths, layouts and schedule, a short name."""


def built_on(device: str, family: str) -> BuiltSlice:
    return BuiltSlice(cut_of(asdict(draw(family, SEED, FIXED))), device)


def described(subject: Any, params: Any) -> Plans:
    return {repr((subject.to_data(), params)): f"{subject.fusion.name} {subject.shape}"}


def captured(family: str, card: str) -> Plans:
    assert not torch.cuda.is_available()
    built = built_on("cpu", family)
    capture: Any = partial(schedulers.capture, built.module, card=card)
    plans: Any = built.call(capture, built.inputs[0])
    return dict(entry for plan in plans for entry in described(plan.subject, plan.params).items())


def really_run(family: str) -> Plans:
    built, found, scheduled = built_on("cuda", family), Plans(), site.Scheduled

    def noting(subject: Any, device: Any, params: Any, *rest: Any) -> Any:
        found.update(described(subject, params))
        return scheduled(subject, device, params, *rest)

    torch.compiler.reset()
    with patch.object(site, "Scheduled", noting):
        Step(built, torch.compile(built.module, backend=schedulers.fuser.backend), 0)()
    torch.cuda.synchronize()
    return found


def main() -> None:
    processes, card = int(sys.argv[1]) if len(sys.argv) > 1 else 5, torch.cuda.get_device_name()
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    context, same = multiprocessing.get_context("spawn"), 0
    with (
        ProcessPoolExecutor(processes, context) as with_gpu,
        ProcessPoolExecutor((processes + 1) // 2, context) as without,
    ):
        with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):  # the first jobs start the processes
            hidden = [without.submit(captured, family, card) for family in FAMILIES]
        real = [with_gpu.submit(really_run, family) for family in FAMILIES]
        for family, *pair in zip(FAMILIES, real, hidden, strict=True):
            if error := pair[0].exception() or pair[1].exception():
                print(f"{family}: {error!r}", flush=True)
                continue
            ran, foreseen = (job.result() for job in pair)
            same += ran == foreseen
            print(f"{family}: {len(ran)} plans ran, of which {len(ran.keys() & foreseen)} were captured")
            for title, plans, others in (("only ran", ran, foreseen), ("only captured", foreseen, ran)):
                for key in plans.keys() - others:
                    print(f"  {title}: {plans[key]}: {key}")
            sys.stdout.flush()
    print(f"{card}: the same plans for {same} of {len(FAMILIES)} slices")


if __name__ == "__main__":
    main()
