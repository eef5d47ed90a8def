"""Execute the notebooks in place and redraw the manual's pictures, from the recordings.

.venv/bin/python scripts/redraw.py    # after scripts/test, which installs what it needs
"""

import base64
import io
import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
COLOURS = 96  # enough for a heat map, at a third of the size


def execute(path: Path, folder: Path) -> nbformat.NotebookNode:
    """In a fresh kernel that works in `folder`. Raises for a cell that does."""
    notebook = nbformat.read(path, as_version=4)
    variables = {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder), "REDUCTION_SCHEDULERS_HOME": str(folder)}
    client = NotebookClient(notebook, timeout=300, record_timing=False, coalesce_streams=True)
    return client.execute(cwd=str(folder), env=os.environ | variables)


def smaller(png: bytes) -> bytes:
    image, output = Image.open(io.BytesIO(png)).convert("RGB"), io.BytesIO()
    image.quantize(COLOURS, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(
        output, "png", optimize=True
    )
    return output.getvalue()


def redraw_notebook(path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        notebook = execute(path, Path(folder))
    for cell in notebook.cells:
        for data in (output.get("data", {}) for output in cell.get("outputs", ())):
            if "image/png" in data:
                data["image/png"] = base64.b64encode(smaller(base64.b64decode(data["image/png"]))).decode()
    nbformat.write(notebook, path)


def redraw_pictures() -> None:
    import shmoo

    frame = shmoo.load(shmoo.RECORDING)
    timm = frame[frame.family == "channels-last batch norm"]
    for plot in (shmoo.plots.bandwidth, shmoo.plots.shmoo):
        image = io.BytesIO()
        plot(timm).savefig(image, format="png", dpi=110)
        (ROOT / "docs" / "pictures" / f"{plot.__name__}.png").write_bytes(smaller(image.getvalue()))


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))  # this checkout, whichever one is installed
    redraw_pictures()
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        print(path.relative_to(ROOT), flush=True)
        redraw_notebook(path)
