import pytest

from shmoo.measure.footprint import L2_MULTIPLE, needed_bytes
from shmoo.workload import Workload

L2_BYTES = 50 << 20


@pytest.mark.parametrize(("l2", "flushed"), [("rotate", True), ("cold", True), ("warm", False)])
def test_a_tiny_size_still_needs_the_memory_that_flushes_the_l2(l2, flushed):
    needed = needed_bytes(Workload("batch_norm", "float16", 2, 8, 5, 5), L2_BYTES, l2)
    assert (needed > L2_MULTIPLE * L2_BYTES) == flushed
