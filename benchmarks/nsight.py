"""Nsight Compute on the slowest batch norm, against the limit, of each class of size. Needs a GPU and `ncu`.

python benchmarks/nsight.py
"""

import argparse
import csv
import subprocess
import sys

from shmoo.sizes.size import Size
from shmoo.terminal import table_text
from shmoo.workload import DIRECTIONS, Workload, workloads

SIZES = [Size(16, 48, 14, 14), Size(16, 40, 56, 56), Size(16, 184, 56, 56), Size(64, 40, 112, 112)]
STALLS = ("long_scoreboard", "barrier", "lg_throttle", "no_instruction")
METRICS = {
    "us": "gpu__time_duration.sum",
    "DRAM read": "dram__bytes_read.sum",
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
    chosen = workloads(SIZES, DIRECTIONS, None)
    if parser.parse_args().profiled:
        run_picks(chosen)
        return
    command = ["ncu", "--csv", "--page=raw", "--print-units=base", "--clock-control=none"]
    command += ["--kernel-name=regex:batch_norm.*_kernel", f"--metrics={','.join(METRICS.values())}"]
    output = subprocess.check_output([*command, sys.executable, __file__, "--profiled"], text=True)
    _units, *kernels = csv.DictReader(line for line in output.splitlines() if line.startswith('"'))
    rows = []
    for workload, kernel in zip(chosen, kernels, strict=True):
        figures = {name: float(kernel[metric].replace(",", "")) for name, metric in METRICS.items()}
        figures["us"] /= 1e3
        figures["DRAM read"] /= workload.problem().input_bytes  # in inputs
        rows.append((str(workload), *(f"{value:.2f}" for value in figures.values())))
    print(table_text(rows, ("", *METRICS)))


if __name__ == "__main__":
    main()
