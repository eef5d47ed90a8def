"""Whether batch-invariant picks keep a row's bits, and their time over the usual picks'. Needs a GPU."""

import argparse

import torch
from plan_timing import compile_all, row_plan, run, tensors_for, times_us

from schedulers import probe_device

MOST_ROWS = 8192
CHECKED = (1, 2, 3, 16, 131, 512, 2049, MOST_ROWS)
TIMED = (1, 512, 2048, MOST_ROWS)
CASES = [
    *((name, width) for name in ("rms_norm", "layer_norm") for width in (128, 768, 2048, 4096, 8192)),
    *(("softmax", width) for width in (64, 197, 1024, 4096, 32_000, 50_257, 151_936)),
    *(("log_probabilities", width) for width in (32_000, 50_257, 128_256, 151_936)),
]


def keeps_bits(name: str, width: int, invariant: bool) -> bool:
    """Each batch is the last rows of the largest, so a row's place changes too. In fp32, all bits show."""
    whole = row_plan(name, MOST_ROWS, width, "float32", batch_invariant=invariant)
    expected = tensors_for(whole)
    run(whole._program, expected)
    for rows in CHECKED[:-1]:
        part = row_plan(name, rows, width, "float32", batch_invariant=invariant)
        found = {key: tensor[-rows:].clone() for key, tensor in expected.items()}
        for key in part.fusion.outputs:
            found[key].zero_()
        run(part._program, found)
        if not all(torch.equal(found[key], expected[key][-rows:]) for key in part.fusion.outputs):
            return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, help="that compile; by default one for each core")
    options = parser.parse_args()
    wanted = [(rows, "float32") for rows in CHECKED] + [(rows, "bfloat16") for rows in TIMED]
    plans = (
        row_plan(name, rows, width, dtype, batch_invariant=invariant)
        for name, width in CASES
        for rows, dtype in wanted
        for invariant in (False, True)
    )
    compile_all((each._program for each in plans), options.processes)
    print(f"{probe_device().name}. Times are of bf16, over the usual pick's, at so many rows.")
    for name, width in CASES:
        ratios = []
        for rows in TIMED:
            usual, invariant = (row_plan(name, rows, width, batch_invariant=on) for on in (False, True))
            usual_us, invariant_us = times_us(usual, [usual._program, invariant._program])
            ratios.append(f"{rows}: {invariant_us / usual_us:.2f}")
        kept, anyway = ("the same" if keeps_bits(name, width, on) else "other" for on in (True, False))
        print(f"{name} of {width:,}: {kept} bits (usual picks: {anyway}); {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
