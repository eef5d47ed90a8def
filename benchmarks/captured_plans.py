"""Whether `capture` with CUDA hidden gives the plans that really run, for ten zoo slices. Needs a GPU.

python benchmarks/captured_plans.py [SLICE ...]

Inductor decides by timing whether to pad a matrix product, which changes the strides of the regions beside
it. A slice whose plans differ therefore runs once more, with that padding turned off.
"""

import multiprocessing
import os
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from ten_slices import chosen_slices, cut_for

import schedulers
from schedulers.fuser.lower import site
from shmoo.backend_bench.zoo.slice_module import BuiltSlice
from shmoo.backend_bench.zoo.stepping import Step

SAME, SAME_UNPADDED, OTHER = "the same plans", "the same plans with shape_padding off", "other plans"

Plans = dict[str, str]
"""For each kernel's maths, layouts and schedule, a short name."""


def described(subject: Any, params: Any) -> Plans:
    return {repr((subject.to_data(), params)): f"{subject.fusion.name} {subject.shape}"}


def captured(name: str, card: str) -> Plans:
    assert not torch.cuda.is_available()
    built = BuiltSlice(cut_for(name), "cpu")
    capture: Any = partial(schedulers.capture, built.module, card=card)
    plans: Any = built.call(capture, built.inputs[0])
    return dict(entry for plan in plans for entry in described(plan.subject, plan.params).items())


def really_run(name: str, **options: Any) -> Plans:
    built, found, scheduled = BuiltSlice(cut_for(name), "cuda"), Plans(), site.Scheduled

    def noting(subject: Any, device: Any, params: Any, *rest: Any) -> Any:
        found.update(described(subject, params))
        return scheduled(subject, device, params, *rest)

    torch.compiler.reset()
    with patch.object(site, "Scheduled", noting):
        Step(built, torch.compile(built.module, backend=schedulers.fuser.backend, options=options), 0)()
    torch.cuda.synchronize()
    return found


def compared(name: str) -> str:
    """Prints what it finds, and returns that in short."""
    card = torch.cuda.get_device_name()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as without_gpu:
        with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):  # the first job starts the process
            hidden = without_gpu.submit(captured, name, card)
        ran, foreseen = really_run(name), hidden.result()
    verdict = SAME
    if ran != foreseen:
        verdict = SAME_UNPADDED if really_run(name, shape_padding=False) == foreseen else OTHER
    lines = [f"{name}: {len(ran)} plans ran, of which {len(ran.keys() & foreseen)} were captured: {verdict}"]
    if verdict == OTHER:
        for title, plans, others in (("only ran", ran, foreseen), ("only captured", foreseen, ran)):
            lines += [f"  {title}: {plans[key]}: {key}" for key in plans.keys() - others]
    print(*lines, sep="\n", flush=True)
    return verdict


def main() -> None:
    names, verdicts = chosen_slices(__doc__.splitlines()[0]), Counter[str]()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(len(names), context) as pool:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        jobs = {pool.submit(compared, name): name for name in names}
        for job in as_completed(jobs):
            if job.exception():
                print(f"{jobs[job]}: {job.exception()!r}", flush=True)
            verdicts["an error" if job.exception() else job.result()] += 1
    counts = ", ".join(f"{verdict} for {count}" for verdict, count in verdicts.most_common())
    print(f"{torch.cuda.get_device_name()}, of {len(names)} slices: {counts}")


if __name__ == "__main__":
    main()
