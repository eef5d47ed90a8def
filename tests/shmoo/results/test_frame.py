import io

import pandas as pd
import pytest

import schedulers
import shmoo
from shmoo.results.frame import rows_of
from shmoo.results.store import read
from shmoo.workload import Workload
from tests.shmoo.results.support import OTHER, PICK, row
from tests.shmoo.results.varied import stored, varied


def test_a_frame_gives_back_its_rows_however_it_is_sorted(tmp_path):
    frame = varied(tmp_path / "db")
    assert rows_of(frame.sample(frac=1, random_state=0)) == read(tmp_path / "db").rows


def test_a_plan_and_an_exported_csv_come_back_too(tmp_path):
    fusion = schedulers.Fusion("mine", y=schedulers.tensor("x").sum())
    plan = schedulers.plan(fusion, {"x": schedulers.TensorSpec((8, 64), "float32")}, dims=-1)
    stored(tmp_path / "db", [row(plan.params, workload=Workload.of_plan(plan)), row(OTHER), row("aten")])
    shmoo.export(tmp_path / "db", text := io.StringIO())
    assert rows_of(pd.read_csv(io.StringIO(text.getvalue()))) == read(tmp_path / "db").rows


def test_params_keep_their_types_beside_peers(tmp_path):
    frame = stored(tmp_path / "db", [row(PICK), row(OTHER), row("aten")])
    assert list(frame[frame.flip_grid].num_warps.astype(str)) == ["8"]
    assert (set(frame.direction), set(frame.input_bytes)) == ({"forward"}, {8 * 24 * 7 * 7 * 2})


def test_what_is_no_frame_of_results_is_refused(varied_frame):
    with pytest.raises(TypeError, match=r"shmoo\.load"):
        rows_of("results.sqlite")
    with pytest.raises(ValueError, match=r"lacks columns.*time_us"):
        rows_of(varied_frame.drop(columns="time_us"))
