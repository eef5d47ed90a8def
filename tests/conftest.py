import ctypes
import gc
import os
import tempfile

import pytest
from hypothesis import HealthCheck, Phase, settings


def _has_gpu():
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(0)
    except OSError:
        return False
    return not (driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) and count.value > 0


HAS_GPU = _has_gpu()
DEVICE = "cuda" if HAS_GPU else "cpu"

# Triton reads this when it is imported.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

os.environ["OMP_NUM_THREADS"] = "1"  # the tensors are tiny, and tests run side by side
_home = tempfile.TemporaryDirectory(prefix="reduction-schedulers-tests-")
os.environ["REDUCTION_SCHEDULERS_HOME"] = _home.name
# A graph from an earlier run's cache would skip the passes that are under test.
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(_home.name, "inductor")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # shrinking a kernel's failure takes minutes
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """The interpreter makes garbage fast, and each collection would walk all that torch has imported."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
