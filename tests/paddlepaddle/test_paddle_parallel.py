"""Tensor and sequence parallelism, on two processes that talk over loopback. The checks are in paddle_ranks.py."""

import contextlib
import importlib.util
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from paddle_harness import ON_ONE_WORKER

pytestmark = ON_ONE_WORKER


def free_endpoint():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return "{}:{}".format(*listener.getsockname())


@pytest.mark.skipif(importlib.util.find_spec("paddle") is None, reason="needs Paddle")
def test_two_ranks_equal_one(tmp_path):
    command = [sys.executable, Path(__file__).with_name("paddle_ranks.py"), free_endpoint(), free_endpoint()]
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    log = tmp_path / "ranks.log"
    with log.open("w") as output:
        ranks = subprocess.Popen(
            command, env=os.environ | settings, stdout=output, stderr=output, cwd=tmp_path, start_new_session=True
        )
    try:
        code = ranks.wait(timeout=300)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(ranks.pid, signal.SIGKILL)  # A rank may still wait for one that has failed.
    assert code == 0, log.read_text()
    assert log.read_text().count("passed ") == 2 * 8
