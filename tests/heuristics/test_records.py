"""Params and devices, and the dicts in which users store them."""

import json
import subprocess
import sys
from dataclasses import FrozenInstanceError, replace

import pytest

from heuristics import Costs, Device, ReductionParams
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


@pytest.mark.parametrize("name", ["V100", "A100", "h100", "H200", "L40S", "RTX 4090", "B200"])
def test_built_in_devices_survive_json(name):
    device = Device.named(name)
    assert Device.from_dict(json.loads(json.dumps(device.to_dict()))) == device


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
