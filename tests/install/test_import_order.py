"""`make test-orders` runs every order of all the front ends. This is the one that a plain import never takes."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import narrowgauge


def test_pytorch_takes_the_cudnn_that_was_opened_from_a_custom_folder(tmp_path):
    wheels = importlib.util.find_spec("nvidia")
    folders = [Path(folder, "cudnn", "lib") for folder in wheels.submodule_search_locations] if wheels else []
    files = [file for folder in folders for file in folder.glob("libcudnn*")]
    if not files:
        pytest.skip("needs cuDNN's wheel")
    for file in files:
        if file.name == "libcudnn.so.9":
            (tmp_path / file.name).write_bytes(file.read_bytes())
        else:
            (tmp_path / file.name).symlink_to(file)
    path = os.pathsep.join([str(Path(narrowgauge.__file__).parents[1]), *sys.path])
    environment = os.environ | {"NARROWGAUGE_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": path}

    command = [sys.executable, Path(__file__).with_name("load_in_order.py"), "cuda", "narrowgauge.torch"]
    loaded = json.loads(subprocess.check_output(command, env=environment))

    assert loaded["cuDNN"] == str(tmp_path / "libcudnn.so.9")
