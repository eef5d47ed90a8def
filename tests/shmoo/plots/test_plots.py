"""Each plot shows the right numbers in the right places."""

from dataclasses import replace

import pytest
from matplotlib.text import Text

from heuristics import Device, predicted_us
from shmoo import plots
from tests.shmoo.results.support import CARD, OTHER, PICK, WORKLOAD, row
from tests.shmoo.results.varied import KNOWN, LABEL, UNTIMED, stored

OF_ONE_FRAME = [name for name in plots.__all__ if name != "changes"]
WIDER = WORKLOAD._replace(c=40)


def words(figure):
    return " ".join(text.get_text().replace("\n", " ") for text in figure.findobj(Text))


def cells(axes):
    xs, ys = ([tick.get_text() for tick in axis.get_ticklabels()] for axis in (axes.xaxis, axes.yaxis))
    return {(xs[round(t.get_position()[0])], ys[t.get_position()[1]]): t.get_text() for t in axes.texts}


def series(axes):
    return {line.get_label(): line.get_xydata().tolist() for line in axes.lines}


@pytest.mark.filterwarnings("ignore:Glyph", "error:constrained_layout")
@pytest.mark.parametrize("name", OF_ONE_FRAME)
def test_each_plot_draws_several_cards_and_families(varied_frame, name):
    figure = getattr(plots, name)(varied_frame[varied_frame.direction == "forward"])
    assert figure._repr_png_().startswith(b"\x89PNG")
    text = words(figure)
    assert KNOWN.card in text
    assert UNTIMED.card not in text
    if name == "shmoo":
        assert LABEL.replace("$", r"\$") in text
    else:
        assert CARD.card in text
        assert "plain reductions" in text


@pytest.mark.parametrize("name", OF_ONE_FRAME)
def test_with_no_times_each_plot_says_so(varied_frame, name):
    untimed = getattr(plots, name)(varied_frame[varied_frame.card == UNTIMED.card])
    assert "Nothing here was timed" in words(untimed)
    assert "µs" not in words(untimed)
    assert not getattr(plots, name)(varied_frame[:0]).axes


def test_the_shmoo_plot_marks_the_pick_the_best_and_failures(tmp_path):
    search = [row(PICK, 6), row(OTHER, 4), row(replace(OTHER, tile_width=8), 5)]
    search += [
        row(replace(PICK, **change), None, status="wrong")
        for change in ({"flip_grid": True}, {"tile_width": 8})
    ]
    frame = stored(tmp_path / "db", search, [row(PICK, 3), row(OTHER, 2)])
    axes = plots.shmoo(frame, WORKLOAD.key, "num_warps", "flip_grid").axes[0]
    assert cells(axes) == {("4", "off"): "6.00", ("8", "on"): "4.00", ("4", "on"): "wrong"}
    marks = {label: [round(x), round(y)] for label, [[x, y]] in series(axes).items()}
    assert marks == {"the best": [1, 1], "a schedule here failed": [0, 0]}
    (outline,) = (patch for patch in axes.patches if patch.get_label() == "the pick's cell")
    assert outline.get_center() == pytest.approx((0, 0))
    assert "In the final, the pick takes 3.00 µs and the best takes 2.00 µs" in axes.get_title()


def test_the_regret_map_tells_regret_from_a_failed_pick_and_from_no_contest(tmp_path):
    rows = [row(PICK, 6), row(OTHER, 4), row(PICK, workload=WORKLOAD._replace(n=16))]
    rows += [row(PICK, None, status="crashed", workload=WIDER), row(OTHER, workload=WIDER)]
    frame = stored(tmp_path / "db", rows)
    assert cells(plots.regret_map(frame).axes[0]) == {
        ("24", "392"): "1.50",
        ("40", "392"): "×",
        ("24", "784"): "–",
    }
    assert "problems: 1 of 3 geometric mean: 1.500" in words(plots.regret_distribution(frame))


def test_bandwidth_credits_everyone_with_the_same_bytes(tmp_path):
    frame = stored(tmp_path / "db", [], [row(PICK, 2), row(OTHER, 1), row("cudnn", 4)])
    size = WORKLOAD.tensor_bytes
    assert series(plots.bandwidth(frame).axes[0]) == {
        name: [[size / 1e6, pytest.approx(2 * size / 1e3 / time)]]
        for name, time in {"heuristic": 2, "best schedule": 1, "cuDNN": 4}.items()
    }


def test_winners_stars_a_kind_that_the_heuristic_missed(tmp_path):
    split = replace(PICK, grid_splits=2, cooperative=True, persistent=True)
    rows = [row(PICK, 2), row(split, 1), row(PICK, 1, workload=WIDER), row(split, 2, workload=WIDER)]
    rows.append(row(PICK, workload=WORKLOAD._replace(c=48)))
    assert cells(plots.winners(stored(tmp_path / "db", rows)).axes[0]) == {
        ("24", "392"): "P*",
        ("40", "392"): "S",
        ("48", "392"): "–",
    }


def test_a_fields_worth_comes_from_the_nearest_schedule_and_not_the_fastest(tmp_path):
    frame = stored(tmp_path / "db", [row(PICK, 2), row(replace(PICK, flip_grid=True), 3), row(OTHER, 1)])
    ticks = plots.field_worth(frame).axes[0].get_yticklabels()
    assert [tick.get_text() for tick in ticks] == ["flip_grid on\nmedian 1.50×, n = 1"]


def test_predictions_need_a_device(tmp_path):
    frame, device = stored(tmp_path / "db", [row(PICK, 7)]), Device.named("a100")
    assert "no built-in device" in words(plots.predicted(frame))
    points = series(plots.predicted(frame, device).axes[0])["heuristic's picks"]
    assert points == [[7, predicted_us(WORKLOAD.problem(), device, PICK)]]


def test_changes_puts_failures_and_regressions_first(tmp_path):
    sizes = [WORKLOAD._replace(c=c) for c in (8, 16, 24, 32)]
    before = stored(tmp_path / "before", [row(PICK, 10, workload=size) for size in sizes])
    rows = [row(PICK, 5, workload=sizes[0]), row(PICK, 20, workload=sizes[1])]
    after = stored(tmp_path / "after", [*rows, row(PICK, None, status="timeout", workload=sizes[2])])
    figure = plots.changes(before, after)
    assert figure._repr_png_().startswith(b"\x89PNG")
    top, bottom = figure.axes
    assert [tick.get_text() for tick in bottom.get_yticklabels()] == [str(sizes[n]) for n in (2, 1, 0)]
    assert [text.get_text() for text in bottom.texts] == ["10.0 → fails", "10.0 → 20.0 µs", "10.0 → 5.00 µs"]
    assert "2 timed in both, geometric mean +0.0%, 1 failing now, 1 not in both" in top.get_title()
    assert "No problem was timed in both" in words(plots.changes(before, after[:0], of="best"))


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda frame: plots.shmoo(frame, "nope"), "no schedules for 'nope'.*such as"),
        (lambda frame: plots.shmoo(frame, x="warps"), "no field named 'warps'"),
        (lambda frame: plots.shmoo(frame, x="num_warps", y="num_warps"), "different fields"),
        (lambda frame: plots.field_worth(frame, "splits"), "no field named 'splits'"),
        (lambda frame: plots.changes(frame, frame, of="peer"), "'heuristic' or 'best'"),
    ],
)
def test_bad_arguments_name_their_cause(varied_frame, draw, cause):
    with pytest.raises(ValueError, match=cause):
        draw(varied_frame)
