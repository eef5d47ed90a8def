"""Nsight Compute on the picks for a suite of batch norms. Needs a GPU and `ncu`.

python benchmarks/nsight.py [--suite wide]

Reads are given as a multiple of the inputs, and writes of the outputs.
"""

import argparse
import csv
import subprocess
import sys

from shmoo import shapes
from shmoo.terminal import table_text
from shmoo.workload import DIRECTIONS, Workload, workloads

STALLS = ("long_scoreboard", "barrier", "lg_throttle", "no_instruction")
METRICS = {
    "us": "gpu__time_duration.sum",
    "DRAM read": "dram__bytes_read.sum",
    "DRAM written": "dram__bytes_write.sum",
    "DRAM % of peak": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "issue slots % used": "smsp__issue_active.avg.pct_of_peak_sustained_active",
    "cycles an instruction": "smsp__average_warp_latency_per_inst_issued.ratio",
    **{stall: f"smsp__average_warps_issue_stalled_{stall}_per_issue_active.ratio" for stall in STALLS},
}


def run_picks(chosen: list[Workload]) -> None:
    import torch

    from heuristics import schedule
    from schedulers import probe_device
    from shmoo.measure.case import Case

    for workload in chosen:
        case = Case(workload, torch.device("cuda", 0), sets=1)
        case.calls(schedule(workload.problem(), probe_device()))[0]()
    torch.cuda.synchronize()
    print(torch.cuda.get_device_name(), file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profiled", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--suite", default="wide")
    arguments = parser.parse_args()
    chosen = workloads(shapes(suite=arguments.suite), DIRECTIONS, None)
    if arguments.profiled:
        run_picks(chosen)
        return
    command = ["ncu", "--csv", "--page=raw", "--print-units=base", "--clock-control=none"]
    command += ["--kernel-name=regex:batch_norm.*_kernel", f"--metrics={','.join(METRICS.values())}"]
    command += [sys.executable, __file__, "--profiled", f"--suite={arguments.suite}"]
    output = subprocess.check_output(command, text=True)
    _units, *kernels = csv.DictReader(line for line in output.splitlines() if line.startswith('"'))
    rows = []
    for workload, kernel in zip(chosen, kernels, strict=True):
        figures = {name: float(kernel[metric].replace(",", "")) for name, metric in METRICS.items()}
        figures["us"] /= 1e3
        problem = workload.problem()
        figures["DRAM read"] /= problem.input_bytes
        figures["DRAM written"] /= problem.moved_bytes - problem.input_bytes
        rows.append((str(workload), *(f"{value:.2f}" for value in figures.values())))
    print(table_text(rows, ("", *METRICS)))


if __name__ == "__main__":
    main()
