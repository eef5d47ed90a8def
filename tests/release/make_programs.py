"""Copies the programs out of a release's manual and notebooks, into one page.

python tests/release/make_programs.py CHECKOUT_OF_THE_RELEASE tests/release/stored/COMMIT/programs.txt
"""

import json
import re
import sys
from pathlib import Path

# It is for those who change the library, and shows names that may change freely.
NOT_FOR_USERS = ("architecture.md",)
BLOCK = re.compile(r"^```(?:python|sh)\n.*?^```\n?", re.DOTALL | re.MULTILINE)


def blocks(page):
    if page.suffix == ".md":
        return BLOCK.findall(page.read_text("utf-8"))
    found = []
    for cell in json.loads(page.read_text("utf-8"))["cells"]:
        text = "".join(cell["source"])
        if cell["cell_type"] == "code":
            found.append(f"```python\n{text}\n```\n")
        else:  # there, Python is an illustration that the notebook never runs
            found += [block for block in BLOCK.findall(text + "\n") if block.startswith("```sh")]
    return found


if __name__ == "__main__":
    release, target = map(Path, sys.argv[1:])
    pages = [release / "README.md", *sorted([*release.glob("docs/*.md"), *release.glob("notebooks/*.ipynb")])]
    sections = (
        f"=== {page.name}\n" + "".join(blocks(page)) for page in pages if page.name not in NOT_FOR_USERS
    )
    target.write_text("".join(sections), "utf-8")
