"""Made the files in `stored/3667160`, with that commit. They are never made again with later code.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/make_3667160.py

It ran under torch 2.11, the oldest that is supported. The sweep is on the made-up card of the release's
tests, so its times are no GPU's.
"""

import dataclasses
import io
import json
import lzma
import os
import tempfile
from pathlib import Path

import subjects
import torch

import schedulers
import shmoo
from heuristics import Costs, Device, ReductionParams
from tests.shmoo.tuning import fake

STORED = Path(__file__).parent / "stored" / "3667160"


def write(name, data):
    """A line for each key."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in data.items())
    (STORED / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def sweep(folder):
    os.environ |= {"FAKE": folder, "REDUCTION_SCHEDULERS_HOME": folder}
    fake.install()
    fake.Fake(Path(folder)).script(run={"2": "wrong"}, costs={})
    db = Path(folder, "results.sqlite")
    shmoo.sweep([*subjects.SIZES, *subjects.plans(Device.named("h100"))], db=db, progress=False)
    (STORED / "results.xz").write_bytes(lzma.compress(db.read_bytes()))
    shmoo.pack(db, STORED / "packed.xz")
    shmoo.export(db, exported := io.StringIO())
    (STORED / "export.csv.xz").write_bytes(lzma.compress(exported.getvalue().replace(str(db), "DB").encode()))
    write("compare.json", shmoo.compare(db)[0].to_dict())
    shmoo.save_winners(db, STORED / "winners.json")
    shmoo.calibrate(results="h100-held-out", output=STORED / "profile.json")


def records():
    params = ReductionParams(fastest_dim=False, vectorize_factor=4, grid_splits=8, cooperative=True)
    device = dataclasses.replace(Device.named("h200"), name="My card", sm_count=100, costs=Costs())
    write("params.json", params.to_dict())
    write("device.json", device.to_dict())


class Scheduled(torch.nn.Module):
    def forward(self, x):
        params = ReductionParams(fastest_dim=True, vectorize_factor=2, tile_width=8, num_warps=2)
        return schedulers.functional.softmax(x, 1, params=params)


def program():
    model = torch.nn.Sequential(subjects.layer_norm(schedulers.nn.LayerNorm), Scheduled())
    exported = torch.export.export(model, (torch.zeros(3, 8),))
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names this machine's folders
    torch.export.save(exported, STORED / "layer_norm.pt2")


def schemas():
    ops = sorted(name for name in torch.ops.schedulers if not name.endswith("backward"))
    write("ops.json", {name: str(getattr(torch.ops.schedulers, name).default._schema) for name in ops})


if __name__ == "__main__":
    STORED.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        sweep(scratch)
    records()
    program()
    schemas()
