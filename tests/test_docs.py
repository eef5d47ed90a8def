"""The manual's examples and the notebooks run, and their links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from shmoo.cli import app
from shmoo.results.locating import remember_gpu_sweep
from tests.shmoo.results.support import row
from tests.shmoo.results.varied import stored

nbformat = pytest.importorskip("nbformat")

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def text_of(path):
    if path.suffix == ".md":
        return path.read_text("utf-8")
    return "\n".join(c.source for c in nbformat.read(path, as_version=4).cells if c.cell_type == "markdown")


def prose_of(path):
    return re.sub(r"^```.*?^```", "", text_of(path), flags=re.DOTALL | re.MULTILINE)


def blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(path), re.DOTALL | re.MULTILINE)


def run_examples(name, folder):
    """From a file, since Triton reads a kernel's source."""
    script = folder / "examples.py"
    script.write_text("\n".join(blocks(PAGES[name], "python")), "utf-8")
    return runpy.run_path(str(script))


def commands(path):
    lines = "".join(blocks(path, "sh")).replace("\\\n", "").splitlines()
    return [re.split(" [|>] ", line)[0] for line in lines if line.startswith("shmoo ")]


@pytest.fixture(scope="module")
def _backend():
    """Installing registers it, and a bare checkout is not installed."""
    import torch

    from schedulers import fuser

    if "schedulers" not in torch.compiler.list_backends():
        torch._dynamo.register_backend(fuser.backend, name="schedulers")


@pytest.mark.usefixtures("_backend")
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if blocks(page, "python")])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REDUCTION_SCHEDULERS_HOME", str(tmp_path))
    run_examples(name, tmp_path)


@pytest.mark.gpu
def test_the_hand_written_kernel_runs_on_a_gpu(tmp_path):
    variables = run_examples("own-kernels.md", tmp_path)
    assert variables["out"].is_cuda
    assert variables["arrivals"].tolist() == [variables["params"].grid_splits] * variables["tiling"].grid[0]


@pytest.mark.parametrize(
    "line", sorted({c for page in [*PAGES.values(), *NOTEBOOKS] for c in commands(page)})
)
def test_commands_run(line, tmp_path, monkeypatch):
    """On a small made-up sweep. Those that measure take up to an hour, and are only parsed."""
    _, name, *arguments = shlex.split(line, comments=True)
    if name in ("sweep", "bench", "calibrate", "rerun", "zoo"):
        assert typer.main.get_command(app).commands[name].make_context(name, arguments).args == []
        return
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REDUCTION_SCHEDULERS_HOME", str(tmp_path))
    for db in ["last.sqlite", *(word for word in arguments if word.endswith(".sqlite"))]:
        stored(tmp_path / db, [row(), row("aten")])
    remember_gpu_sweep(tmp_path / "last.sqlite")
    result = CliRunner().invoke(app, [name, *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "--output" not in arguments or Path(arguments[arguments.index("--output") + 1]).stat().st_size


def test_links_lead_to_files_and_headings():
    for path in [*PAGES.values(), *NOTEBOOKS]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(path)):
            target = path.parent / file if file else path
            assert target.exists(), f"{path.name} links to {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{path.name} links to {file}#{anchor}"


def pictures(notebook):
    return sum("image/png" in o.get("data", {}) for cell in notebook.cells for o in cell.get("outputs", ()))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_notebooks_run_and_are_committed_with_their_pictures(path, tmp_path):
    from scripts.redraw import execute

    committed = nbformat.read(path, as_version=4)
    assert all(cell.execution_count for cell in committed.cells if cell.cell_type == "code")
    assert pictures(execute(path, tmp_path)) == pictures(committed)


def names_in(text):
    return set(re.findall(r"`([^`]+)`", text))


def test_the_manual_lists_every_stage_and_no_other():
    """Users exclude them by name, and the warning for a wrong name points there."""
    from schedulers.fuser.pipeline import NAMES

    table = text_of(PAGES["compile.md"]).partition("| Stage |")[2].partition("\n\n")[0]
    assert names_in(" ".join(line.split("|")[1] for line in table.splitlines()[2:])) == set(NAMES)


def test_the_architectures_paths_exist():
    paths = [
        name for name in names_in(prose_of(PAGES["architecture.md"])) if re.fullmatch(r"\S+(/|\.py)", name)
    ]
    folders = [ROOT / folder for folder in (".", "schedulers", "schedulers/codegen", "heuristics", "shmoo")]
    assert paths
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []
