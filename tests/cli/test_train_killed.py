"""`narrowgauge train` in processes that really die, or cannot write, and then resume."""

import contextlib
import json
import os
import random
import resource
import signal
import sys
from pathlib import Path

import safetensors.torch
import torch

import narrowgauge
from narrowgauge.cli import main
from support.caps import CAPS
from support.ranks import forks

TINY = "--data text --layers 1 --hidden 32 --ffn 32 --context 16 --batch 4 --steps 6 --deterministic"
RESUME = "--resume --out run --checkpoint-every 1e-9"
CHECKPOINT = "checkpoint.safetensors"


def kill_at(event, name, count=1):
    """Dies just before the file operation that Python reports as `event`, when it meets `name` for that time."""
    left = [count]

    def watch(seen, arguments):
        if seen == event and str(arguments[0]).endswith(name):
            left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def fill_disk(kills):
    """A write stops after 64 KiB, in the middle of a checkpoint. It fails, or else the kernel kills the process."""

    def watch(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".partial"):  # Not before, or a kernel's cache would be hit.
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if kills else signal.SIG_IGN)
    sys.addaudithook(watch)


def train_with_fault(folder, cap, flags, fault, *arguments):
    os.chdir(folder)
    if cap:
        narrowgauge.limit_device(*CAPS[cap])
    torch.set_num_threads(1)
    with open("log", "w") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        fault(*arguments)
        status = main(["train", *flags.split()])
    os._exit(status)


def steps_saved():
    return len(safetensors.torch.load_file(f"run/{CHECKPOINT}")["losses"])


def test_a_run_that_dies_again_and_again_ends_with_the_bits_of_an_unbroken_one(device, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    Path("text").write_text("".join(random.Random(0).choices(["to ", "be ", "or ", "not "], k=500)))

    def status_of(flags, *fault):
        arguments = tmp_path, request.config.getoption("--cap"), f"{flags} --device {device}", *fault
        process = forks().Process(target=train_with_fault, args=arguments)
        process.start()
        request.addfinalizer(process.kill)
        process.join()
        return process.exitcode

    assert main(f"train {TINY} --device {device} --out whole".split()) == 0

    # With the second checkpoint written whole, but not yet in its place.
    start = f"{TINY} --out run --checkpoint-every 1e-9"
    assert status_of(start, kill_at, "os.rename", ".partial", 2) == -signal.SIGKILL, Path("log").read_text()
    assert steps_saved() == 1

    assert status_of(RESUME, fill_disk, True) == -signal.SIGXFSZ, Path("log").read_text()
    assert Path(f"run/.{CHECKPOINT}.partial").stat().st_size == 1 << 16

    assert status_of(RESUME, fill_disk, False) == 1
    assert f"cannot write run/{CHECKPOINT} (File too large)" in Path("log").read_text()
    assert "go on from the last checkpoint with --resume" in Path("log").read_text()
    assert (os.listdir("run"), steps_saved()) == ([CHECKPOINT], 1)

    # Between two steps, and then between the two files of the report.
    assert status_of(RESUME, kill_at, "open", ".partial", 3) == -signal.SIGKILL, Path("log").read_text()
    assert steps_saved() == 3
    assert status_of(RESUME, kill_at, "os.rename", ".loss.png.partial") == -signal.SIGKILL, Path("log").read_text()

    assert main(f"train {RESUME} --device {device}".split()) == 0
    assert sorted(os.listdir("run")) == [CHECKPOINT, "loss.png", "metrics.json"]
    resumed, whole = (safetensors.torch.load_file(f"{out}/{CHECKPOINT}") for out in ("run", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    resumed, whole = (json.loads(Path(out, "metrics.json").read_text()) for out in ("run", "whole"))
    assert resumed["held_out_bits"] == whole["held_out_bits"]
