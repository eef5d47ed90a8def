import pytest

from shmoo.pool import Launcher, Task
from shmoo.pool.roles import compile_worker


@pytest.fixture(scope="module")
def in_compile_process():
    """Calls a function of this folder, named as "module:function", where Triton's interpreter is off."""
    launcher = Launcher()
    worker = compile_worker(launcher, [])

    def call(function, **arguments):
        outcome = worker.run(Task(f"tests.schedulers.{function}", arguments, 300))
        assert outcome.status == "ok", outcome.message
        return outcome.value

    yield call
    launcher.close()
