from heuristics.heuristic import schedule
def candidates(problem, device, **pins):
    return [schedule(problem, device, **pins)]
