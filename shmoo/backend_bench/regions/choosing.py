"""The cases that --suite regions asks for."""

import schedulers
from shmoo.backend_bench.regions.suite import CASES, GROUPS, REGIONS
from shmoo.sizes.selection import listed


def case_names(suite: str) -> list[str]:
    """From "regions", or from groups, regions and cases by name, as in "regions:bias_gelu,adaln/dit_xl"."""
    _, colon, chosen = suite.partition(":")
    names: list[str] = []
    given = listed(chosen) if colon else REGIONS
    for name in (name for each in given for name in GROUPS.get(each, [each])):
        region = name.partition("/")[0]
        own = [case for case in CASES if case.startswith(f"{region}/")]
        if not own:
            raise ValueError(f"no region named {region!r}: choose from {', '.join([*REGIONS, *GROUPS])}")
        if name != region and name not in own:
            raise ValueError(f"no case named {name!r}: choose from {', '.join(own)}")
        names += own if name == region else [name]
    return list(dict.fromkeys(names))


def plans(suite: str) -> list[schedulers.Plan]:
    """What the backend runs for those cases, forward and backward."""
    cases = [CASES[name] for name in case_names(suite)]
    return [plan for case in cases for plan in schedulers.capture(case.function, *case.inputs("meta"))]
