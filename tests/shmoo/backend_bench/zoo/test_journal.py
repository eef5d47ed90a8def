"""The file from which a run resumes."""

import pytest

from shmoo.backend_bench.journal import open_journal
from shmoo.backend_bench.zoo.drawing import draw
from shmoo.backend_bench.zoo.results import Fitted, Side, SliceResult


def result(name):
    plan = Fitted("fused_mean", [8, 4], True, [], [{"registers": 32, "spill_bytes": 0, "shared_bytes": 0}])
    side = Side(1.5, 100, [2.0], {"gemm": 1.0}, {"outputs": {"output 0": 0.01, "output 1": None}})
    return SliceResult(draw(f"timm/{name}", 0, {}), plans=[plan], stock=side, fused=side)


def opened(path, seed=0):
    return open_journal(path, "shmoo zoo", {"seed": seed}, SliceResult.from_dict)


@pytest.fixture
def path(tmp_path):
    with opened(tmp_path / "zoo.jsonl") as journal:
        journal.add(result("a").to_dict())
        journal.add(result("b").to_dict())
    return tmp_path / "zoo.jsonl"


def test_a_run_that_was_killed_at_any_byte_resumes(path):
    whole = path.read_bytes()
    for length in [*range(0, len(whole), 37), len(whole) - 1, len(whole)]:
        path.write_bytes(whole[:length])
        with opened(path) as journal:
            kept = max(0, whole[: length + 1].count(b"\n") - 1)  # a line that lacks only its end counts
            assert journal.stored == [result("a"), result("b")][:kept]
            for name in "ab"[kept:]:
                journal.add(result(name).to_dict())
        assert path.read_bytes() == whole


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: b"my notes", "was not written by shmoo zoo"),
        (lambda text: b"\xff\x00\n" + text, "was not written by shmoo zoo"),
        (lambda text: b"[1]\n", "was not written by shmoo zoo"),
        (lambda text: text.replace(b'"seed": 0', b'"seed": 7', 1), "whose seed was 7, and now it is 0"),
        (lambda text: text.replace(b'"timm/a"', b"timm/a", 1), "line 2 of .* is damaged"),
        (lambda text: text + b"{}\n", "line 4 of .* is damaged"),
        (lambda text: text.replace(b'"ok"', b'"fine"'), "line 2 of .* is damaged"),
    ],
)
def test_a_foreign_or_damaged_file_is_left_as_it_is(path, spoil, cause):
    path.write_bytes(spoiled := spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=cause), opened(path):
        pass
    assert path.read_bytes() == spoiled


def test_two_runs_cannot_share_a_file(path):
    with opened(path), pytest.raises(ValueError, match="another run is writing"), opened(path):
        pass
