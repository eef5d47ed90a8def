"""A sweep in a real Jupyter kernel."""

import os

import pytest

from tests.shmoo.pool.support import ROOT
from tests.shmoo.tuning.fake import SIZE


def test_a_sweep_shows_progress_survives_an_interrupt_and_resumes(fake):
    variables = {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(fake.folder / "ipython")}
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel(
        env=os.environ | variables
    )
    bars, errors, streams = [], [], []

    def watch(message):
        kind, content = message["msg_type"], message["content"]
        if kind.endswith("display_data"):
            bars.append(content["data"]["text/html"])
            if "best" in bars[-1] and not any("best" in bar for bar in bars[:-1]):
                manager.interrupt_kernel()
        errors.extend([content["ename"]] if kind == "error" else [])
        streams.extend([content["text"]] if kind == "stream" else [])

    def cell(code):
        return client.execute_interactive(code, output_hook=watch, timeout=120)["content"]["status"]

    sweep = f"result = shmoo.sweep([{SIZE}], db={str(fake.db)!r}, direction='forward')"
    try:
        fake.script(seconds=0.3)
        assert cell(f"import shmoo, sys, tests.shmoo.tuning.fake as fake; fake.install(); {sweep}") == "error"
        assert errors == ["SweepInterrupted"]
        kept = fake.rows()
        assert cell(f"assert sys.last_value.result.new_rows == {len(kept)} > 0") == "ok"
        fake.script()
        assert cell(f"{sweep}; assert not result.unfinished") == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert fake.rows()[: len(kept)] == kept
    assert (
        f'<progress value="1" max="1"></progress> 1/1 problems; {len(fake.rows()) - len(kept)} new'
        in bars[-1]
    )
    assert "[1/1] 64x72x14x14 forward" in "".join(streams)
    assert "\x1b" not in "".join(streams)
