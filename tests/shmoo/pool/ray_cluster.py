"""A real Ray cluster of several nodes, on loopback only. Its GPUs are only tokens.

Use `with start_cluster(Node(), Node()) as cluster`, or import the `ray_cluster` fixture, and connect to
`cluster.address` inside the block. The nodes belong to a helper process, so Ray stays out of pytest's.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[3]
# For the nodes, and for every driver that connects to them.
LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # use 127.0.0.1; do not look for a route to 8.8.8.8
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",  # or Ray writes a token into the home directory
}
SETTINGS = {
    "prestart_worker_first_driver": False,  # spare the CPU
    "enable_worker_prestart": False,
    "enable_metrics_collection": False,
    "worker_niceness": 0,  # at the default of 15, actors starve on a loaded machine
    "memory_monitor_refresh_ms": 0,  # other tests' memory is no reason to kill an actor
}


@dataclass(frozen=True)
class Node:
    """Its workers see $TEST_NODE, its index. `gpus` are CUDA_VISIBLE_DEVICES tokens."""

    gpus: tuple[str, ...] = ()
    cpus: int = 2
    environment: dict[str, str] = field(default_factory=dict)


class Cluster:
    def __init__(self, helper):
        self._helper = helper
        self.address = self._ask()

    def add_node(self, node):
        return self._ask(add=asdict(node))

    def kill_node(self, index):
        """SIGKILL the node's Ray processes."""
        self._ask(kill=index)

    def _ask(self, **request):
        if request:
            print(json.dumps(request), file=self._helper.stdin, flush=True)
        reply = self._helper.stdout.readline()
        assert reply, "the Ray cluster's helper died"
        return json.loads(reply)


@contextmanager
def start_cluster(*nodes):
    """These nodes, and a head that has no resources."""
    if find_spec("ray") is None:
        pytest.importorskip("ray")
    with (
        mock.patch.dict(os.environ, LOOPBACK_ONLY),
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,  # short, for sockets
        subprocess.Popen(
            [sys.executable, "-m", "tests.shmoo.pool.ray_cluster"],
            cwd=ROOT,
            env={**os.environ, "PYTHONPATH": str(ROOT), "RAY_TMPDIR": folder},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as helper,
    ):
        cluster = Cluster(helper)
        for node in nodes:
            cluster.add_node(node)
        yield cluster


@pytest.fixture
def ray_cluster():
    """Two nodes with no GPUs: two interpreter stations."""
    with start_cluster(Node(), Node()) as cluster:
        yield cluster


def _serve():
    """Run the cluster until standard input closes."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    from ray import cluster_utils
    from ray._private.node import Node as RayNode

    # Even with the dashboard and usage statistics off, this server probes cloud metadata addresses.
    mock.patch.object(RayNode, "start_api_server").start()
    cluster = cluster_utils.Cluster()
    if hasattr(cluster, "_auth_mode"):  # newer versions turn tokens on, whatever the environment says
        cluster = cluster_utils.Cluster(enable_token_auth=False)
    common = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "include_log_monitor": False}
    nodes = []
    try:
        cluster.add_node(num_cpus=0, no_monitor=True, _system_config=dict(SETTINGS), **common)
        print(json.dumps(cluster.address), file=replies)
        for request in map(json.loads, sys.stdin):
            if "add" in request:
                node = Node(**request["add"])
                variables = {"CUDA_VISIBLE_DEVICES": ",".join(node.gpus), "TEST_NODE": str(len(nodes))}
                with mock.patch.dict(os.environ, variables | node.environment):
                    nodes.append(cluster.add_node(num_cpus=node.cpus, num_gpus=len(node.gpus), **common))
            else:
                cluster.remove_node(nodes[request["kill"]], allow_graceful=False)
            print(len(nodes) - 1, file=replies)
    except Exception:
        traceback.print_exc()
    finally:
        for node in reversed(cluster.list_all_nodes()):
            node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
        os.killpg(os.getpid(), signal.SIGKILL)  # a killed node's agents would linger for a minute


if __name__ == "__main__":
    _serve()
