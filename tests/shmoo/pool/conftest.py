import pytest

from shmoo.pool import open_local_pool
from tests.shmoo.pool.support import IDENTITY


@pytest.fixture
def pool():
    with open_local_pool(IDENTITY, devices=[], cpu_workers=2, compile_processes=1) as opened:
        yield opened


@pytest.fixture
def behaviour(tmp_path, monkeypatch):
    """The file that tells `scripted_handshake` what to do."""
    path = tmp_path / "behaviour"
    path.write_text("work")
    monkeypatch.setenv("BEHAVIOUR", str(path))
    return path


@pytest.fixture
def starts(tmp_path, monkeypatch):
    """The folder where `scripted_handshake` leaves the pid of each worker."""
    path = tmp_path / "starts"
    path.mkdir()
    monkeypatch.setenv("STARTS", str(path))
    return path
