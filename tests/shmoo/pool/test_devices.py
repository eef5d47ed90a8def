"""Device discovery, against a small stand-in for the CUDA driver."""

import shutil
import subprocess

import pytest

from shmoo.pool import WorkerStartError, open_local_pool
from tests.shmoo.pool.support import IDENTITY

DRIVER = """
#include <stdlib.h>
#include <string.h>
static int visible(void) {
    const char *token = getenv("CUDA_VISIBLE_DEVICES");
    return token ? *token && strstr("0 1 2 3 GPU-8f6a MIG-77c1 MIG-GPU-8f6a/1/0", token) : 4;
}
int cuInit(unsigned flags) { return getenv("FAIL_WITH") ? atoi(getenv("FAIL_WITH")) : visible() ? 0 : 100; }
int cuDeviceGetCount(int *count) { *count = visible(); return 0; }
"""


@pytest.fixture(scope="module")
def driver_folder(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return folder


@pytest.fixture(autouse=True)
def _driver(driver_folder, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver_folder), prepend=":")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def seen_by_workers():
    with open_local_pool(IDENTITY, cpu_workers=2) as pool:
        environments = [station.info["environment"] for station in pool.stations]
    return [(each["CUDA_VISIBLE_DEVICES"], each.get("TRITON_INTERPRET")) for each in environments]


@pytest.mark.parametrize(
    ("visible", "tokens"),
    [
        (None, ["0", "1", "2", "3"]),
        ("3,2", ["3", "2"]),
        ("GPU-8f6a", ["GPU-8f6a"]),
        ("MIG-77c1,MIG-GPU-8f6a/1/0", ["MIG-77c1", "MIG-GPU-8f6a/1/0"]),
        ("1, 1,", ["1"]),
        ("0,9,1", ["0"]),
        ("2,-1,3", ["2"]),
    ],
)
def test_each_worker_gets_its_token_unchanged(monkeypatch, visible, tokens):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert seen_by_workers() == [(token, None) for token in tokens]


@pytest.mark.parametrize(
    ("name", "value"),
    [*(("CUDA_VISIBLE_DEVICES", value) for value in ("", "-1", "NoDevFiles")), ("FAIL_WITH", "100")],
)
def test_no_gpu_means_the_interpreter(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert seen_by_workers() == [("", "1")] * 2


def test_a_driver_that_cannot_load_shows_no_token(monkeypatch, tmp_path):
    (tmp_path / "libcuda.so.1").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert seen_by_workers() == [("", "1")] * 2


def test_a_broken_driver_is_an_error(monkeypatch):
    monkeypatch.setenv("FAIL_WITH", "803")
    with pytest.raises(WorkerStartError, match="error 803"):
        seen_by_workers()
