"""A program that follows a release's manual keeps working. `make_programs.py` copied them out.

Where users gain by a break, apply the changelog's upgrade step to the stored program, in the same commit.
"""

import re
import runpy
from pathlib import Path

import pytest

import schedulers
from tests import test_docs

STORED = Path(__file__).parent / "stored"


def pages():
    for path in sorted(STORED.glob("*/programs.txt")):
        _, *parts = re.split(r"^=== (.*)\n", path.read_text("utf-8"), flags=re.MULTILINE)
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            yield f"{path.parent.name}-{name}", text


def joined(text, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


# By their text, so that one that two releases share runs once.
PROGRAMS = {code: name for name, text in pages() if (code := joined(text, "python"))}
COMMANDS = {
    re.split(" [|>#] ", line)[0].strip()
    for _, text in pages()
    for line in joined(text, "sh").replace("\\\n", "").splitlines()
    if line.startswith("shmoo ")
}
_backend = test_docs._backend


@pytest.mark.usefixtures("_backend", "fake")  # a sweep gets a made-up card, which is quick
@pytest.mark.parametrize("code", PROGRAMS, ids=PROGRAMS.get)
def test_a_documented_program_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "program.py"  # Triton reads a kernel's source
    script.write_text(code, "utf-8")
    try:
        runpy.run_path(str(script))
    finally:
        schedulers.load_winners(None)


@pytest.mark.parametrize("line", sorted(COMMANDS))
def test_a_documented_command_runs(line, tmp_path, monkeypatch):
    test_docs.test_commands_run(line, tmp_path, monkeypatch)
