import pytest

from shmoo.results.comparison import comparisons
from tests.shmoo.results.support import CARD, OTHER, PICK, WORKLOAD, row


def only(rows):
    (comparison,) = comparisons(rows, [])
    return comparison


def test_regret_peers_limit_and_the_fields_that_differ():
    (result,) = only(
        [row(PICK, 6), row(OTHER, 4), row("cudnn", 12), row("aten", 20), row("limit", 2)]
    ).problems
    assert (result.best, result.best_peer) == (OTHER, "cudnn")
    assert result.differences == {"num_warps": (4, 8), "flip_grid": (False, True)}
    assert result.ratios() == {
        "regret": 1.5,
        "heuristic_speedup": 2,
        "best_speedup": 3,
        "heuristic_over_limit": 3,
        "best_over_limit": 2,
        "peer_over_limit": 6,
    }


def test_the_overall_regret_is_a_geometric_mean():
    other = WORKLOAD._replace(c=40)
    rows = [row(PICK, 4), row(OTHER, 1), row(PICK, 1, workload=other), row(OTHER, 9, workload=other)]
    assert only(rows).to_dict()["geomean_regret"] == pytest.approx(2)


def test_the_latest_final_outranks_the_search_and_earlier_finals():
    finals = [row(PICK, 9, final=3), row(OTHER, 3, final=3), row(PICK, 5, final=5), row(OTHER, 4, final=5)]
    assert only([row(PICK, 5), row(OTHER, 1), *finals]).geomean_regret == pytest.approx(1.25)


def test_a_schedule_that_was_ever_last_seen_wrong_never_wins():
    assert only([row(PICK, 5), row(OTHER, 1, status="wrong")]).problems[0].best == PICK
    assert only([row(PICK, 5), row(OTHER, 1), row(OTHER, None, status="wrong")]).problems[0].best == PICK


def test_cards_are_never_compared_with_each_other():
    faster = CARD._replace(card="Faster")
    found = comparisons([row(PICK, 5), row(OTHER, 6), row(OTHER, 1, environment=faster)], [])
    assert [(c.environment.card, c.geomean_regret) for c in found] == [("Faster", None), (CARD.card, 1)]


@pytest.mark.parametrize("before", [[row(PICK, 5)], [], [row(OTHER, None, status="wrong")]])
def test_a_search_or_a_benchmark_that_timed_only_the_pick_gives_no_regret(before):
    rows = [*before, row(PICK, 5, final=2), row("cudnn", 10, final=2)]
    assert (only(rows).geomean_regret, only(rows).problems[0].ratios()["heuristic_speedup"]) == (None, 2)


def test_a_peers_failure_is_not_taken_for_ours():
    rows = [row(PICK), row(OTHER, None, status="crashed"), row("aten", None, status="wrong")]
    assert only(rows).tally == "1 ok, 1 crashed, 1 wrong (1 of the failures: a peer's)"
