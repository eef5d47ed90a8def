"""What becomes of entries that fail, whichever benchmark they belong to."""

import json
from dataclasses import dataclass

import pytest

from shmoo.backend_bench.printing import Output, print_results
from shmoo.backend_bench.results import Result
from shmoo.backend_bench.runner import Entry, open_runner


@dataclass
class Found(Result):
    name: str
    process: int | None = None
    was_alone: bool | None = None


class Acting(Entry):
    """Its compile ends as its name says."""

    def __init__(self, runner, name):
        super().__init__(runner, name, Found(name))

    def compile(self):
        self.result.was_alone = self.alone
        name = "fits" if self.alone and self.name == "large" else self.name
        self.result.process = self.call(name, "tests.shmoo.backend_bench.fake_tasks:act", name=name)
        return True

    def measure(self):
        return True

    def profile(self):
        self.call("profiling", "tests.shmoo.backend_bench.fake_tasks:act", name="raise")


def run(names, workers=1, **limits):
    said = []
    with open_runner(False, said.append, **limits) as runner:
        entries = [Acting(runner, name) for name in names]
        results = runner.run(entries, [runner.worker() for _ in range(workers)])
        return {result.name: result for result in results}, "\n".join(said)


def test_an_entry_that_fails_loses_no_other_and_a_missing_profile_is_no_failure():
    found, said = run(["a", "raise", "b", "abort", "hang", "c"], timeout=2)
    assert [found[name].failure.splitlines()[0] for name in ("raise", "abort", "hang")] == [
        "raise: RuntimeError: planted",
        "abort: the process was killed by SIGABRT",
        "hang: no answer within 2 s",
    ]
    assert found["a"].process == found["b"].process != found["c"].process > 0
    assert found["a"].failure is None
    assert "a: no profile, after a failure in profiling" in said


@pytest.mark.parametrize(("timeout", "place"), [(None, 0), (60, -1)])
def test_an_entry_that_lacks_memory_compiles_again_alone(timeout, place):
    found, _ = run(["large", "a", "b"], workers=2, timeout=timeout)
    assert list(found)[place] == "large"
    assert {name: result.was_alone for name, result in found.items()} == {
        "large": True,
        "a": False,
        "b": False,
    }
    assert not any(result.failure for result in found.values())


def test_with_no_time_an_entry_fails_in_stages_and_otherwise_has_no_result():
    assert run(["a"], budget=1e-9)[0]["a"].failure == "a: the budget ran out"
    assert run(["a", "hang"], budget=3, timeout=60)[0].keys() <= {"a"}


def test_a_run_with_no_results_still_prints_json(capsys):
    print_results([], Output("slices", lambda found: {"count": len(found)}, lambda found: ""), as_json=True)
    assert json.loads(capsys.readouterr().out) == {"slices": [], "count": 0}
