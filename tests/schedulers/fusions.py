"""Plans a fusion as the backend does, which may sum a value that is repeated along the reduced axes."""

from schedulers.planning.inference import infer_subject
from schedulers.planning.plans import plan_for
from tests.schedulers.support import CARD


def plan_as_written(fusion, tensors, dims, second_dims=None, device=CARD, params=None, **pins):
    return plan_for(infer_subject(fusion, tensors, dims, second_dims), device, params, pins)
