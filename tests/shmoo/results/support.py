from heuristics import ReductionParams
from shmoo.results.row import Environment, Row
from shmoo.workload import Workload

CARD = Environment("Made-up card", "2", "3", "g", "graph", "rotate")
WORKLOAD = Workload("batch_norm", "float16", 8, 24, 7, 7)
PICK = ReductionParams(fastest_dim=False)
OTHER = ReductionParams(fastest_dim=False, num_warps=8, flip_grid=True)


def row(contender=PICK, time_us=1.0, **fields):
    defaults = {"environment": CARD, "workload": WORKLOAD, "status": "ok", "is_pick": contender == PICK}
    return Row(contender=contender, time_us=time_us, **defaults | fields)
