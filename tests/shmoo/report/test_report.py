import base64
import re
from html import unescape
from xml.etree import ElementTree

import pytest

import shmoo
from shmoo.sizes.size import Size
from tests.shmoo.cli.test_commands import run
from tests.shmoo.results.support import CARD, OTHER, PICK, WORKLOAD, row
from tests.shmoo.results.varied import LABEL, UNTIMED, stored


def visible(page):
    return " ".join(unescape(re.sub(r"<style>.*</style>|<[^>]*>", " ", page, flags=re.DOTALL)).split())


def pictures(page):
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', page)
    return [" ".join(ElementTree.fromstring(base64.b64decode(image)).itertext()) for image in images]


def report_of(folder, *rounds):
    stored(folder / "db", *rounds)
    shmoo.save_report(folder / "db", folder / "report.html")
    return (folder / "report.html").read_text("utf-8")


def test_the_command_writes_one_page_with_figures_plots_losses_and_failures(tmp_path):
    db, output = tmp_path / "my db", tmp_path / "new" / "report.html"
    search = [row(PICK, 6), row(OTHER, 4), row("cudnn", None, status="crashed", message="<i>died</i>\nhere")]
    final = [row(PICK, 6), row(OTHER, 4), row("aten", 3), row("limit", 2)]
    stored(db, search, final, sizes=[Size(*WORKLOAD.shape, LABEL + "\x01")])
    stored(tmp_path / "old", [row(PICK, 3)])
    assert run("report", db, "--output", output, "--baseline", tmp_path / "old").stderr == ""
    page = output.read_text("utf-8")
    text = visible(page)
    assert f"{CARD.card} torch 2 Triton 3 Generator g Timer graph, L2 rotate" in text
    assert "channels-last batch norm forward 1 0.50× 0.50× 0.75× 1.50× 1.50× 3.00×" in text
    assert "1.50× 6.00 4.00 num_warps 4 → 8, flip_grid False → True" in text
    for role, number in {"pick:": 4, "best:": 5, "aten:": 6, "crashed cudnn <i>died</i> here": 3}.items():
        assert f"{role} shmoo rerun {number} --db '{db}'" in text
    assert LABEL in text
    assert "<script" not in page
    assert set(re.findall(r'(?:src|href)="(#|data:|[^"]*)', page)) == {"#", "data:"}
    drawn = pictures(page)
    assert len(drawn) == len(shmoo.plots.__all__)
    assert "3.00 → 6.00 µs" in drawn[0]
    assert any(LABEL in picture for picture in drawn)


def test_with_no_times_there_are_no_figures(tmp_path):
    page = report_of(
        tmp_path,
        [row(PICK, None, environment=UNTIMED), row(OTHER, None, environment=UNTIMED, status="wrong")],
    )
    assert all(words in visible(page) for words in ("nothing was timed", "1 ok, 1 wrong", "shmoo rerun 2"))
    assert not re.search("µs|×|<img", page)


def test_an_empty_database_makes_a_page_that_says_so(tmp_path):
    assert "There are no measurements" in report_of(tmp_path)


def test_cards_stay_apart_and_a_lone_pick_has_no_regret(tmp_path):
    other = CARD._replace(triton="4")
    page = report_of(tmp_path, [], [row(PICK, 2), row("aten", 4)], [row(PICK, 1, environment=other)])
    first, second = visible(page).split("Headline figures")[1:]
    assert "forward 1 – – – – – –" in first
    assert "forward 1 2.00× 2.00× 2.00× – – –" in second
    assert re.findall("<h2[^>]*>(.*)</h2>", page) == [f"{CARD.card}, triton {n}" for n in (4, 3)]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("db.html", "is a database"),
        ("results.sqlite", "must end in .html"),
        ("folder.html", "not a regular file"),
    ],
)
def test_a_report_never_replaces_a_database(tmp_path, name, cause):
    (tmp_path / "folder.html").mkdir()
    databases = [tmp_path / "db.html", tmp_path / "results.sqlite"]
    for db in databases:
        stored(db, [row()])
    before = [db.read_bytes() for db in databases]
    with pytest.raises(ValueError, match=cause):
        shmoo.save_report(databases[0], tmp_path / name)
    assert [db.read_bytes() for db in databases] == before


def test_a_report_that_fails_leaves_the_last_one(tmp_path):
    page = report_of(tmp_path)
    with pytest.raises(ValueError, match="No such file"):
        shmoo.save_report(tmp_path / "missing", tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text("utf-8") == page
