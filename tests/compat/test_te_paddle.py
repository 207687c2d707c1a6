"""Runs paddle_cases.py in a process where no other framework can be imported."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import sys
sys.modules.update(torch=None, jax=None)
import narrowgauge.compat, pytest
narrowgauge.compat.enable()
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.skipif(importlib.util.find_spec("paddle") is None, reason="needs Paddle")
def test_the_served_paddle_paths():
    cases = Path(__file__).with_name("paddle_cases.py")
    command = [sys.executable, "-c", PROGRAM, "-q", "--noconftest", "-p", "no:cacheprovider", "-p", "timeout", cases]
    path = os.pathsep.join(sys.path)
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTHONPATH": path}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
