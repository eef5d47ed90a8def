"""Params and devices, and the dicts in which users store them."""

import json
import pickle
import subprocess
import sys
import tomllib
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import pytest

from heuristics import Costs, Device, Problem, ReductionParams, explain
from heuristics.device import BUILT_IN
from heuristics.params import FIELD_TYPES

PARAMS = ReductionParams(fastest_dim=False)


@pytest.mark.parametrize("field", FIELD_TYPES)
def test_every_field_takes_part_in_equality_and_survives_json(field):
    changed = replace(PARAMS, **{field: True if FIELD_TYPES[field] is bool else getattr(PARAMS, field) + 1})
    assert len({PARAMS, changed, replace(changed)}) == 2
    assert str(changed) != str(PARAMS)
    assert ReductionParams.from_dict(json.loads(json.dumps(changed.to_dict()))) == changed
    with pytest.raises(FrozenInstanceError):
        setattr(changed, field, 1)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (PARAMS.to_dict() | {"version": 2}, "format version 2"),
        (PARAMS.to_dict() | {"warps": 2}, "no field 'warps'"),
        (PARAMS.to_dict() | {"num_warps": "4"}, "num_warps must be a whole number"),
        (PARAMS.to_dict() | {"flip_grid": 1}, "True or False"),
        ({}, "lacks fastest_dim"),
        ([], "is a dict"),
    ],
)
def test_a_bad_record_names_its_cause(record, cause):
    with pytest.raises(ValueError, match=cause):
        ReductionParams.from_dict(record)


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_devices_survive_json(name):
    device = Device.named(name)
    assert Device.from_dict(json.loads(json.dumps(device.to_dict()))) == device


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("Tesla V100-SXM2-16GB", "v100"),
        ("Tesla T4", "t4"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA L40S", "l40s"),
        ("A100", "a100"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100 80GB PCIe", "a100-80gb-pcie"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100-PCIE-40GB", "a100-40gb"),
        ("A100 40 GB", "a100-40gb"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA GeForce RTX 3090", "rtx3090"),
        ("RTX 4090", "rtx4090"),
        ("NVIDIA GeForce RTX 5090", "rtx5090"),
    ],
)
def test_a_drivers_name_finds_its_own_variant(name, short):
    assert Device.named(name).name == short


@pytest.mark.parametrize(
    "name",
    ["NVIDIA H100 NVL", "NVIDIA GeForce RTX 3090 Ti", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA L40", ""],
)
def test_an_unknown_variant_is_not_taken_for_its_relative(name):
    with pytest.raises(ValueError, match="no built-in device"):
        Device.named(name)


def test_explain_says_when_it_has_assumed_a_bandwidth():
    def says_so(device):
        return "900 GB/s was assumed" in str(explain(Problem.of("sum", (64, 64), "float32"), device))

    mine = Device(name="mine", sm_count=20, l2_bytes=1 << 22)
    assert says_so(mine)
    assert says_so(pickle.loads(pickle.dumps(replace(mine, sm_count=30))))
    assert not says_so(replace(mine, dram_bandwidth=900 * 10**9))
    assert not says_so(Device.named("v100"))
    for device in (mine, Device.named("v100")):
        loaded = Device.from_dict(json.loads(json.dumps(device.to_dict())))
        assert (loaded, says_so(loaded)) == (device, device is mine)


def test_a_bandwidth_may_be_a_float():
    device = Device(name="mine", sm_count=20, l2_bytes=1 << 22, dram_bandwidth=3.35e12)
    assert repr(device.dram_bandwidth) == "3350000000000"
    for bandwidth in (float("nan"), float("inf"), 0.0, -1e9):
        with pytest.raises(ValueError, match="dram_bandwidth"):
            replace(device, dram_bandwidth=bandwidth)


def test_the_heuristics_alone_are_packaged_as_the_same_version_with_no_dependencies():
    root = Path(__file__).parents[2]
    files = {f: tomllib.loads((f / "pyproject.toml").read_text("utf-8")) for f in (root, root / "heuristics")}
    whole, alone = (file["project"] for file in files.values())
    assert len({folder / file["tool"]["hatch"]["version"]["path"] for folder, file in files.items()}) == 1
    assert alone["requires-python"] == whole["requires-python"]
    assert "dependencies" not in alone


def test_a_bad_device_names_its_cause():
    with pytest.raises(ValueError, match="choose one of v100"):
        Device.named("h900")
    with pytest.raises(ValueError, match="sm_count"):
        Device(name="mine", sm_count=0, l2_bytes=1 << 20)


def test_heuristics_imports_only_the_standard_library():
    script = "import sys; a = set(sys.modules); import heuristics; print(*set(sys.modules) - a)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert {name.partition(".")[0] for name in loaded.split()} - sys.stdlib_module_names == {"heuristics"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_loads_with_its_costs(encoding, tmp_path):
    device = replace(Device.named("l40s"), costs=Costs(poll_us=2))
    (tmp_path / "card").write_text(json.dumps(device.to_dict()), encoding)
    assert Device.load(tmp_path / "card") == device


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"costs": {"poll_us": 0}}, "poll_us must be a positive number"),
        ({"costs": {"poll_us": float("nan")}}, "poll_us must be a positive number"),
        ({"costs": {"usable_l2": 2}}, "at most 1"),
        ({"costs": {"polls": 1}}, "no field 'polls'"),
        ({"costs": None}, "is a dict"),
        ({"version": 2}, "format version 2"),
        ({"name": "x" * 2**20}, "limit of 1 MiB"),
    ],
)
def test_a_bad_profile_names_its_file_and_cause(change, cause, tmp_path):
    (tmp_path / "card").write_text(json.dumps(Device.named("h100").to_dict() | change))
    with pytest.raises(ValueError, match=f"{tmp_path}.*{cause}"):
        Device.load(tmp_path / "card")
