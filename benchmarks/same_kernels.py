"""Show that this checkout and another generate the same kernels from the same params. Needs no GPU.

Two kernels are the same if their source has the same syntax tree apart from names, and their arguments and
launches agree. Where only the trees differ, the PTX decides. A sample of the others is compiled too.
"""

import argparse
import ast
import hashlib
import importlib
import json
import os
import pkgutil
import re
import subprocess
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import combinations_with_replacement
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import shmoo
from heuristics import Device, ReductionParams, candidates, schedule
from heuristics.device import BUILT_IN
from heuristics.model.geometry import Geometry
from schedulers import codegen
from shmoo.results import fingerprint
from shmoo.sizes.suites import SUITES
from shmoo.workload import DIRECTIONS, Workload, workloads

HERE = Path(__file__).resolve().parents[1]
CAPABILITY = (9, 0)
# What names the source in PTX: comments, and the place of a failed check.
_SOURCE_IN_PTX = re.compile(r"//.*|^\.global .*assert(File|Func).*", re.MULTILINE)


class Case(NamedTuple):
    workload: Workload
    card: str
    params: ReductionParams

    def __str__(self) -> str:
        return f"{self.workload.key} on {self.card}: {self.params}"


# What each checkout does in a process of its own, with only what both have.


def _described(case: Case) -> Any:
    """For each kernel, its source and all else about it."""
    kernels = []
    for program in case.workload.program(Device.named(case.card), case.params).chain:
        code = program.code._asdict() | {"arguments": [argument[1:] for argument in program.code.arguments]}
        rest = {name: value for name, value in vars(program).items() if name not in ("code", "tails")}
        kernels.append(code | rest)
    return kernels


def _compiled(case: Case) -> Any:
    from schedulers.runtime.compiler import compile_code

    chain = case.workload.program(Device.named(case.card), case.params).chain
    kernels = (compile_code(step.code, phases, CAPABILITY) for step in chain for phases in step.gpu_launches)
    texts = (" ".join(_SOURCE_IN_PTX.sub("", kernel.asm["ptx"]).split()) for kernel in kernels)
    return [hashlib.sha256(text.encode()).hexdigest() for text in texts]


def _device_functions() -> list[tuple[str, str]]:
    """Each one's name and syntax tree, as the GPU gets it."""
    names = (module.name for module in pkgutil.walk_packages(codegen.__path__, f"{codegen.__name__}."))
    values = (value for name in names for value in vars(importlib.import_module(name)).values())
    jitted = {value.__name__ + value.__module__: value for value in values if hasattr(value, "src")}
    return [(each.__name__, ast.dump(ast.parse(textwrap.dedent(each.src)))) for each in jitted.values()]


def serve(job: str) -> None:
    """Answers each line of its input with one."""
    assert Path(codegen.__file__).is_relative_to(Path.cwd()), f"{codegen.__file__} is of another checkout"
    if job == "functions":
        print(json.dumps(_device_functions()))
    for line in sys.stdin:
        workload, card, params = json.loads(line)
        case = Case(Workload(*workload), card, ReductionParams(**params))
        try:
            answer = (_described if job == "describe" else _compiled)(case)
        except Exception as error:
            answer = f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"
        print(json.dumps(answer))


def ask(checkout: Path, job: str, cases: list[Case]) -> list[Any]:
    """An answer that is a string is an error."""
    lines = "".join(json.dumps([case.workload, case.card, asdict(case.params)]) + "\n" for case in cases)
    own = {"PYTHONPATH": str(checkout), "TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    command = [sys.executable, str(Path(__file__).resolve()), str(checkout), "--serve", job]
    answers = subprocess.check_output(command, input=lines, text=True, cwd=checkout, env=os.environ | own)
    return list(map(json.loads, answers.splitlines()))


# The cases.


def suite_workloads(suites: list[str]) -> list[Workload]:
    found: list[Workload] = []
    for suite in suites:
        if suite.startswith("regions"):
            from shmoo.backend_bench.regions.choosing import plans

            found += map(Workload.of_plan, plans(suite))
        else:
            found += workloads(shmoo.shapes(suite=suite), DIRECTIONS, None)
    return list({workload.key: workload for workload in found}.values())


def read_plans(path: Path) -> Iterator[tuple[Workload, ReductionParams | None]]:
    for record in map(json.loads, path.read_text().splitlines()):
        subject, params = record["subject"], record.get("params")
        spec = json.dumps({"fusion": subject["fusion"]} | subject, separators=(",", ":"))
        workload = Workload("plan", subject["layouts"][0][1], 1, 1, 1, 1, spec)
        yield workload, ReductionParams.from_dict(params) if params else None


def other_schedules(problems: list[Workload], cards: list[str], count: int) -> Iterator[Case]:
    """For `count` problems, one schedule with random pins and two of the tuner's. Families take turns."""
    from tests.strategies import random_params

    random, families = Random(0), dict[str, list[Workload]]()
    for workload in problems:
        families.setdefault(workload.family, []).append(workload)
    for _ in range(count):
        workload, card = random.choice(random.choice(list(families.values()))), random.choice(cards)
        problem, device = workload.problem(), Device.named(card)
        tuned = candidates(problem, device)
        for params in (random_params(random, problem, device), *random.sample(tuned, min(2, len(tuned)))):
            yield Case(workload, card, params)


def random_fusions(count: int) -> Iterator[Case]:
    """The tests' own, which have gathers, integers and several stages."""
    from tests.schedulers.support import CARD
    from tests.schedulers.test_random_fusions import random_plan
    from tests.strategies import random_params

    for seed in range(count):
        plan, _ = random_plan(seed, random_params)
        yield Case(Workload.of_plan(plan), CARD.name, plan.params)


def gather_cases(options: argparse.Namespace) -> list[Case]:
    plans = [plan for path in options.plans for plan in read_plans(path)]
    problems = list(dict.fromkeys([*suite_workloads(options.suites), *(workload for workload, _ in plans)]))
    cases = [Case(workload, options.cards[0], params) for workload, params in plans if params]
    for card in options.cards:
        cases += (Case(each, card, schedule(each.problem(), Device.named(card))) for each in problems)
    cases += other_schedules(problems, options.cards, options.others)
    return list(dict.fromkeys([*cases, *random_fusions(options.fusions)]))


# The comparison.


def difference(ours: Any, theirs: Any) -> str | None:
    """The fields in which two descriptions differ."""
    if isinstance(ours, str) or isinstance(theirs, str):
        return " and ".join(
            f"{n} failed ({a})" for n, a in (("ours", ours), ("theirs", theirs)) if isinstance(a, str)
        )
    if len(ours) != len(theirs):
        return "the number of kernels"
    fields = set()
    for one, other in zip(ours, theirs, strict=True):
        fields |= {name for name in {*one, *other} - {"source"} if one.get(name) != other.get(name)}
        if fingerprint.essence(one["source"]) != fingerprint.essence(other["source"]):
            fields.add("source")
    return ", ".join(sorted(fields)) or None


def _is_refusal(answer: Any) -> bool:
    return isinstance(answer, str) and answer.startswith("ValueError")


def modes(case: Case, kernels: Any) -> frozenset[str]:
    """What a case exercises: its features, its exchange, and the device functions that it calls."""
    problem = case.workload.problem()
    calls = (name for kernel in kernels for name in fingerprint.essence(kernel["source"]).calls)
    kinds = [
        Geometry(problem, case.params).exchange,
        f"{case.params.exchange_hops} hops",
        f"{problem.passes} passes",
    ]
    called = (name for name in calls if not name.startswith(kernels[0]["name"].removesuffix("kernel")))
    return frozenset([*case.params.in_use(), *kinds, *called, f"{kernels[0]['arguments'][-1][0]} indices"])


def sample(described: dict[Case, Any], count: int) -> tuple[list[Case], set[str]]:
    """Cases that cover every mode, and then as many pairs of modes as they can. Also the modes left out."""
    by_size = sorted(described, key=lambda case: -case.params.unroll_factor - case.params.held_tiles)
    smallest = {modes(case, described[case]): case for case in by_size}
    pairs = {own: set(combinations_with_replacement(sorted(own), 2)) for own in smallest}
    missing, covered, chosen = set[str]().union(*smallest), set[tuple[str, str]](), []
    while pairs and len(chosen) < count:
        best = max(pairs, key=lambda own: (len(own & missing), len(pairs[own] - covered)))
        missing, covered = missing - best, covered | pairs.pop(best)
        chosen.append(smallest[best])
    return chosen, missing


def compare(other: Path, cases: list[Case], count: int) -> bool:
    checkouts = (HERE, other)
    ours, theirs = (set(map(tuple, ask(checkout, "functions", [])[0])) for checkout in checkouts)
    changed = sorted({name for name, _ in ours ^ theirs})
    print(f"{len(ours)} device functions, of which these differ: {', '.join(changed) or 'none'}", flush=True)

    described, before = (dict(zip(cases, ask(c, "describe", cases), strict=True)) for c in checkouts)
    refused = {case for case in cases if described[case] == before[case] and _is_refusal(before[case])}
    print(f"Both refuse {len(refused)} cases, in the same words")
    cases = [case for case in cases if case not in refused]
    reasons = {case: found for case in cases if (found := difference(described[case], before[case]))}
    same = {case: described[case] for case in cases if case not in reasons}
    sources = {kernel["source"] for kernels in same.values() for kernel in kernels}
    print(f"{len(same):,} of {len(cases):,} cases are the same apart from names, in {len(sources):,} sources")

    chosen, missing = sample(same, count)
    print(
        f"A sample of {len(chosen)} leaves out these modes: {', '.join(sorted(missing)) or 'none'}",
        flush=True,
    )
    chosen += [case for case, reason in reasons.items() if reason == "source"]
    for case, one, another in zip(chosen, *(ask(c, "compile", chosen) for c in checkouts), strict=True):
        if isinstance(one, str) or isinstance(another, str):
            reasons[case] = str(difference(one, another))
        elif one != another:
            reasons[case] = "PTX"
        elif reasons.pop(case, None):
            print(f"  another tree, but the same PTX: {case}")
    print(f"{sum(case not in reasons for case in chosen)} of {len(chosen)} compile to the same PTX")
    for case, reason in reasons.items():
        print(f"  {reason}: {case}")
    print(f"Differences: {dict(Counter(reasons.values())) or 'none'}")
    return not (reasons or changed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the other checkout's folder")
    parser.add_argument("suites", nargs="*", default=[*SUITES, "regions"], help="by default all, and regions")
    lines = 'files whose lines are {"subject": Subject.to_data(), "params": to_dict() or null}'
    parser.add_argument("--plans", type=Path, nargs="+", default=[], help=lines)
    parser.add_argument(
        "--cards",
        nargs="+",
        choices=BUILT_IN,
        default=["h100", "a100", "t4"],
        help="the first gets the plans' params",
    )
    parser.add_argument(
        "--others", type=int, default=300, help="problems that also get other schedules than the pick"
    )
    parser.add_argument("--fusions", type=int, default=500, help="random fusions, with random params")
    parser.add_argument("--sample", type=int, default=40, help="cases to compile although their trees agree")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve)
    if not (options.checkout / "schedulers" / "codegen").is_dir():
        parser.error(f"{options.checkout} is no checkout of this project")
    try:
        cases = gather_cases(options)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    sys.exit(not compare(options.checkout.resolve(), cases, options.sample))


if __name__ == "__main__":
    main()
