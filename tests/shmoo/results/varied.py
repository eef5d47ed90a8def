"""Made-up results with all that analysis must cope with."""

import random
from contextlib import closing

import pytest

import shmoo
from heuristics import Device, candidates, predicted_us
from shmoo.results.row import INTERPRETER, peers_of
from shmoo.results.store import Store
from shmoo.sizes.size import Size
from shmoo.workload import DIRECTIONS, workloads
from tests.shmoo.results.support import CARD, row

LABEL = r"<script>alert(1)</script> $\frac$ & 层"
KNOWN = CARD._replace(card="Made-up H100 80GB")
UNTIMED = CARD._replace(card=INTERPRETER, timer="", l2="")
SIZES = [Size(64, 72, 14, 14, LABEL), Size(8, 24, 7, 7), Size(4096, 160, op="sum", dims=(0,))]


def stored(path, *rounds, sizes=()):
    """The frame of a search and then its finals, each a list of rows."""
    with closing(Store(path)) as store:
        store.add_sizes(sizes)
        for position, rows in enumerate(rounds):
            store.add(rows, final=position > 0)
    return shmoo.load(path)


def varied(path, sizes=SIZES):
    """Several families on one card; one size with no peers on an unknown card; and the interpreter."""
    device, noise = Device.named("h100"), random.Random(0)
    search, finals = [], []
    for environment, chosen in ((CARD, sizes[1:2]), (KNOWN, sizes), (UNTIMED, sizes[1:2])):
        for workload in workloads(chosen, DIRECTIONS, None):
            problem = workload.problem()
            pick, *others = candidates(problem, device)[:24]
            base = predicted_us(problem, device, pick)
            times = {pick: base} | {params: base * noise.uniform(0.9, 2) for params in others}
            times[others[0]] = base * (0.5 if workload.size_key == sizes[0].key else 0.85)
            where = {"environment": environment, "workload": workload}
            if environment == UNTIMED:
                search += [row(params, None, is_pick=params == pick, **where) for params in times]
                continue
            del times[others[-1]]
            search += [row(params, time, is_pick=params == pick, **where) for params, time in times.items()]
            search.append(row(others[-1], None, status="wrong", message="<b>y</b> differs\nat 3", **where))
            final = {params: times[params] for params in (pick, others[0])}
            if environment == KNOWN:
                final |= {peer: base * noise.uniform(1, 3) for peer in peers_of(workload, True)}
                final["limit"] = 0.4 * base
            finals.append([row(who, time, is_pick=who == pick, **where) for who, time in final.items()])
    return stored(path, search, *finals, sizes=sizes)


@pytest.fixture(scope="session")
def varied_frame(tmp_path_factory):
    return varied(tmp_path_factory.mktemp("varied") / "results.sqlite")
