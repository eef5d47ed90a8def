"""What keeps `shmoo --help` fast. benchmarks/commands.py has the time."""

from tests.shmoo.cli.test_commands import run


def test_help_loads_nothing_heavy():
    result = run("--help", PYTHONPROFILEIMPORTTIME="1")
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "shmoo.cli" in loaded
    assert not loaded & {"torch", "triton", "numpy", "pandas", "matplotlib", "jinja2", "schedulers"}
