"""Tensor and sequence parallelism, on two processes that talk over loopback. The checks are in paddle_ranks.py."""

import importlib.util
import os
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
    endpoints, logs = [free_endpoint(), free_endpoint()], [tmp_path / f"rank{rank}.log" for rank in range(2)]
    shared = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_TRAINERS_NUM": "2",
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_MASTER": endpoints[0],
    }
    processes = []
    try:
        for rank, (endpoint, log) in enumerate(zip(endpoints, logs, strict=True)):
            environment = shared | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint}
            with log.open("w") as output:
                command = [sys.executable, Path(__file__).with_name("paddle_ranks.py")]
                processes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output, cwd=tmp_path))
        codes = [process.wait(timeout=200) for process in processes]
    finally:
        for process in processes:
            process.kill()
    outputs = [log.read_text() for log in logs]
    assert codes == [0, 0], "\n".join(outputs)
    assert [output.count("passed ") for output in outputs] == [8, 8]
