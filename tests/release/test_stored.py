"""What users stored with a release opens whole, and means what it meant. `make_*.py` made the files."""

import csv
import io
import json
import lzma
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.export.passes import move_to_device_pass

import schedulers
import shmoo
from heuristics import Device, ReductionParams
from schedulers import functional
from schedulers.planning.plans import plan_for
from schedulers.planning.tuned import Winners
from shmoo.results import store
from tests.conftest import DEVICE
from tests.release import subjects
from tests.schedulers.support import CARD, assert_close, channel_vectors, channels_last, outcome, randn

FIRST, SECOND = (Path(__file__).parent / "stored" / commit for commit in ("3667160", "75aeed7"))


def contents(path):
    """The larger files are kept compressed."""
    return path.read_bytes() if path.exists() else lzma.decompress(Path(f"{path}.xz").read_bytes())


def saved(path):
    return json.loads(contents(path))


def holds(new, old):
    """Whether `new` has all of `old`. It may have more keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], old[key]) for key in old.keys() - {"version"})
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == (pytest.approx(old) if isinstance(old, float) else old)


@pytest.fixture(params=[FIRST, SECOND], ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def db(release, tmp_path):
    path = tmp_path / "results.sqlite"
    path.write_bytes(contents(release / "results"))
    return path


def assert_rows_are_there(release, db, new_rows=0):
    shmoo.export(db, text := io.StringIO())
    now = list(csv.DictReader(io.StringIO(text.getvalue().replace(str(db), "DB"))))
    then = list(csv.DictReader(io.StringIO(contents(release / "export.csv").decode())))
    assert len(now) == len(then) + new_rows
    assert [{column: row[column] for column in then[0]} for row in now[: len(then)]] == then
    assert holds(shmoo.compare(db)[-1].to_dict(), saved(release / "compare.json"))


def test_a_database_opens_whole_and_reading_does_not_change_it(release, db):
    before = db.read_bytes()
    assert_rows_are_there(release, db)
    assert db.read_bytes() == before


def test_a_packed_database_opens_whole():
    assert_rows_are_there(FIRST, FIRST / "packed.xz")


def test_a_sweep_adds_to_it_and_keeps_its_rows_apart(release, db, fake):
    assert fake.db == db
    result = fake.sweep(subjects.SIZES[:1], timer="graph")
    assert result.new_rows > 0
    assert len(shmoo.compare(db)) == 2
    assert_rows_are_there(release, db, result.new_rows)


@pytest.fixture(params=["saved by the release", "saved now from its database", "saved again"])
def winners(request, release, db, tmp_path):
    """Loads them for this card. Gives the params that the release saved, by op."""
    path = tmp_path / "winners.json"
    if "database" not in request.param:
        path.write_bytes(contents(release / "winners.json"))
    if "release" not in request.param:
        Winners().save(path) if path.exists() else shmoo.save_winners(db, path)
    path.write_text(path.read_text().replace("Made-up card", CARD.name))
    entries = saved(release / "winners.json")["winners"]
    assert schedulers.load_winners(path) == len(entries)
    yield {entry["problem"].split()[0]: ReductionParams.from_dict(entry["params"]) for entry in entries}
    schedulers.load_winners(None)


def test_winners_apply_to_plans(release, winners):
    def plans(card):
        return subjects.plans(card) + (subjects.typed_plans(card) if release == SECOND else [])

    tuned = plans(CARD)
    assert [plan.params for plan in tuned] == [winners[plan.fusion.name] for plan in tuned]
    elsewhere = plans(replace(CARD, name="Another card"))
    assert [plan.params for plan in elsewhere] != [plan.params for plan in tuned]


def test_winners_apply_to_ops(winners, monkeypatch):
    found, find = {}, Winners.find

    def recorded(self, fusion, problem, device):
        found[fusion.name] = find(self, fusion, problem, device)
        return found[fusion.name]

    monkeypatch.setattr(Winners, "find", recorded)
    x = channels_last(8, 24, 7, 7)
    vectors = dict(zip(("running_mean", "running_var", "weight", "bias"), channel_vectors(x), strict=True))
    with torch.no_grad():
        functional.batch_norm(x, **vectors, training=True)
    rows, weight = randn(6, 64, dtype=torch.bfloat16), randn(64, dtype=torch.bfloat16)
    outcome(functional.layer_norm, (rows, (64,), weight, weight.clone()), {})
    functional.argmax(randn(64, 48, dtype=torch.bfloat16), 0)
    assert found == {op: winners[op] for op in ("batch_norm", "layer_norm", "layer_norm_backward", "argmax")}


def test_params_devices_and_profiles_keep_every_value():
    assert holds(
        ReductionParams.from_dict(saved(FIRST / "params.json")).to_dict(), saved(FIRST / "params.json")
    )
    assert holds(Device.from_dict(saved(FIRST / "device.json")).to_dict(), saved(FIRST / "device.json"))
    assert holds(Device.load(FIRST / "profile.json").to_dict(), saved(FIRST / "profile.json"))


def test_an_exported_program_loads_and_runs():
    program = torch.export.load(FIRST / "layer_norm.pt2")
    assert "schedulers.layer_norm" in str(program.graph)
    x = randn(3, 8)
    expected = subjects.layer_norm(torch.nn.LayerNorm).to(DEVICE).double()(x.double()).softmax(1)
    assert_close(program.module().to(DEVICE)(x).detach(), expected.detach())


def tensors(stored):
    """A tensor is stored as its type and its elements, and a scalar as it is."""

    def made(name, elements):
        dtype = getattr(torch, name)
        exact = torch.float64 if dtype.is_floating_point else dtype
        return torch.tensor(elements, dtype=exact).to(dtype).to(DEVICE)

    return {name: made(*value) if isinstance(value, list) else value for name, value in stored.items()}


def assert_as_the_release_gave(now, then):
    assert now.keys() == then.keys()
    for name, expected in tensors(then).items():
        found = now[name].detach()
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
        if expected.is_floating_point():
            # One step of a 16-bit type, or a few of fp32, since a sum's order is the schedule's to choose.
            rtol = {1: 0, 2: torch.finfo(expected.dtype).eps}.get(expected.itemsize, 2e-5)
            found, expected = found.double(), expected.double()
            torch.testing.assert_close(found, expected, rtol=rtol, atol=1e-6, equal_nan=True, msg=name)
        else:
            assert found.tolist() == expected.tolist(), name


RUNS = saved(SECOND / "runs.json")


@pytest.fixture(scope="module")
def stored_subjects():
    return {row.workload.op: row.workload.subject() for row in store.read(SECOND / "results.xz").rows}


@pytest.mark.parametrize("name", RUNS)
def test_a_saved_fusion_gives_what_it_gave(name, stored_subjects):
    """Many of them are spelled in ways that are refused today, or that mean something else."""
    subject = stored_subjects[name]
    saved_again = type(subject).from_data(json.loads(json.dumps(subject.to_data())))
    for loaded in (subject, saved_again):
        outputs = plan_for(loaded, CARD, None, {}).run(**tensors(RUNS[name]["given"]))
        assert_as_the_release_gave(outputs, RUNS[name]["gave"])


def test_an_exported_program_with_plans_gives_what_it_gave():
    program, run = torch.export.load(SECOND / "program.pt2"), saved(SECOND / "program.json")
    assert "schedulers.run" in str(program.graph)
    if DEVICE != "cpu":
        program = move_to_device_pass(program, DEVICE)
    results = program.module()(*tensors(run["given"]).values())
    assert_as_the_release_gave({str(n): result for n, result in enumerate(results)}, run["gave"])


def test_a_pickled_module_keeps_its_activation():
    module = torch.load(SECOND / "module.pt", DEVICE, weights_only=False)
    x = randn(5, 3)
    expected = torch.nn.functional.leaky_relu(x.double() / (1 + module.eps) ** 0.5, 0.2)
    assert_close(module(x).detach(), expected)
    assert (module.num_features, module.activation) == (3, "leaky_relu(0.2)")


def test_every_op_takes_what_an_exported_program_gives_it(release):
    for name, schema in saved(release / "ops.json").items():
        now = getattr(torch.ops.schedulers, name).default._schema
        assert now.is_backward_compatible_with(torch._C.parse_schema(schema)), name
