"""`narrowgauge train` on several ranks, against one process."""

import contextlib
import io
import json
import math
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from data_parallel_harness import wider
from tqdm import tqdm

import narrowgauge
from narrowgauge.cli import main
from narrowgauge.cli.train import checkpoint
from narrowgauge.cli.train.data import Corpus
from narrowgauge.cli.train.layout import Layout
from narrowgauge.cli.train.mesh import ALONE, Mesh
from narrowgauge.cli.train.mixture import Mixture
from narrowgauge.cli.train.settings import Settings
from narrowgauge.cli.train.trainer import Trainer
from narrowgauge.cli.train.world import World
from support.sharding import assert_near, noise
from support.traffic import Traffic

TINY = "--data text --layers 1 --hidden 32 --ffn 32 --context 16 --batch 4 --steps 3 --lr 0.003"
STRIPED = "--model hyena --layers 4 --heads 2"
FILES = ["checkpoint.safetensors", "loss.png", "metrics.json"]


@pytest.fixture(autouse=True)
def _in_folder_with_text(tmp_path, monkeypatch):
    """Its stretches have alphabets of their own, so that a batch's loss and gradients tell which windows it had."""
    monkeypatch.chdir(tmp_path)
    draw = random.Random(0)
    Path("text").write_text("".join("".join(draw.choices([*map(chr, range(n, n + 3))], k=20)) for n in range(33, 123)))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def command(folder, device, flags, stop_after=None, own_flags=()):
    """The status, stdout and stderr. With `stop_after`, the last rank alone gets a SIGTERM after that step."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    step = Trainer.step
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a rank would leak.

    def step_then_stop(trainer):
        step(trainer)
        if trainer.steps_done == stop_after and rank == size - 1:
            signal.raise_signal(signal.SIGTERM)

    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
        mock.patch.object(Trainer, "step", step_then_stop),
        mock.patch("narrowgauge.cli.train.report._plot"),  # It takes longer than the training.
    ):
        status = main(["train", f"--device={device}", *flags.split(), *(own_flags[rank].split() if own_flags else ())])
    return status, out.getvalue(), err.getvalue()


@pytest.fixture
def train(ranks, device, tmp_path):
    def run(size, flags, status=0, **options):
        arguments = tmp_path, device, flags
        results = ranks(size)(command, *arguments, **options) if size > 1 else [command(*arguments, **options)]
        assert [result[0] for result in results] == [status] * size, results
        return results

    return run


def tensors(out):
    return safetensors.torch.load_file(Path(out, "checkpoint.safetensors"))


def metrics(out):
    return json.loads(Path(out, "metrics.json").read_text())


def assert_same_run(out, alone):
    """The optimizer's first moments stand for the gradients.

    BF16 activations are summed in another order. Quantizers magnify that to whole codes, and E5M2's are 25% apart.
    """
    actual, expected = tensors(out), tensors(alone)
    bits, weights, moments = {"bf16": (0.004, 0.01, 0.08), "nvfp4": (0.03, 0.1, 0.7)}.get(
        metrics(alone)["settings"]["recipe"], (0.02, 0.08, 0.5)
    )
    assert {key: value.shape for key, value in actual.items()} == {key: value.shape for key, value in expected.items()}
    torch.testing.assert_close(actual["losses"], expected["losses"], rtol=0, atol=bits)
    assert metrics(out)["held_out_bits"] == pytest.approx(metrics(alone)["held_out_bits"], abs=bits)
    assert metrics(out)["parameters"] == metrics(alone)["parameters"]
    for key, value in expected.items():
        if key.endswith((".exp_avg", ".momentum_buffer")):
            assert_near(actual[key], value, moments, key)
        elif key.endswith(("weight", ".decay")):
            assert_near(actual[key], value, weights, key)
        elif "fp8_meta_scale" in key:  # Gradients that were a rank's mean would be twice as large, or more.
            torch.testing.assert_close(actual[key], value, rtol=0.4, atol=0, msg=key)


@pytest.mark.parametrize(
    ("layout", "flags"),
    [
        (Layout(data=2), "--recipe bf16 --experts 3 --topk 3 --optimizer muonclip"),
        (Layout(context=4), f"--recipe bf16 {STRIPED} --optimizer muonclip"),
        (Layout(context=2, tensor=2), f"--recipe delayed {STRIPED}"),
        (Layout(data=2, tensor=2), "--recipe current --heads 2 --optimizer muonclip"),
        wider(Layout(data=2, context=2), "--recipe mxfp8"),
        (Layout(tensor=2), "--recipe block --heads 2 --experts 2 --ffn 33"),
        wider(Layout(data=2), "--recipe nvfp4 --model hyena --no-attention"),
    ],
    ids=lambda value: f"d{value.data}c{value.context}t{value.tensor}" if isinstance(value, Layout) else None,
)
def test_a_layout_trains_as_one_process_does(train, layout, flags):
    train(1, f"{TINY} {flags} --out alone")
    parallel = f"--tensor-parallel {layout.tensor} --context-parallel {layout.context}"
    (_, out, err), *others = train(layout.ranks, f"{TINY} {flags} {parallel} --out ranks")

    assert_same_run("ranks", "alone")
    assert sorted(os.listdir("ranks")) == FILES
    assert Layout(**metrics("ranks")["ranks"]) == layout
    assert f"{layout.ranks} over gloo: data {layout.data} x context {layout.context} x tensor {layout.tensor}" in out
    assert "3/3" in err
    assert others == [(0, "", "")] * len(others)


def test_a_run_stops_on_one_rank_s_signal_and_resumes_on_other_layouts(train, device, capsys):
    flags = f"{TINY} {STRIPED} --steps 4"
    train(1, f"{flags} --out alone")
    stopped = 128 + signal.SIGTERM
    results = train(4, f"{flags} --tensor-parallel 2 --out ranks", stopped, stop_after=1)
    assert "Saved step 1 of 4" in results[0][2]
    train(1, "--resume --out ranks", stopped, stop_after=2)
    train(2, "--resume --out ranks --context-parallel 2")

    assert_same_run("ranks", "alone")
    assert main(["generate", "ranks", "ab", f"--device={device}", "--max-tokens=3"]) == 0
    assert capsys.readouterr().out


@pytest.mark.gpu  # Only a machine with one has the cores for it.
def test_resuming_on_the_same_layout_repeats_every_bit(train):
    flags = f"{TINY} --heads 2 --tensor-parallel 2 --deterministic"
    train(4, f"{flags} --out whole")
    train(4, f"{flags} --out parts", 128 + signal.SIGTERM, stop_after=2)
    train(4, "--resume --tensor-parallel 2 --out parts")
    torch.testing.assert_close(tensors("parts"), tensors("whole"), rtol=0, atol=0)


def on_mesh(device, layout):
    device = torch.device(device, 0) if device == "cuda" else torch.device(device)
    return device, Mesh.connect(World(dist.group.WORLD), layout, device)


def balance_and_scores(folder, device):
    device, mesh = on_mesh(device, Layout(data=2, context=2))
    settings = Settings(1, 32, 32, 2, 16, 4, 1, 0.003, "bf16", optimizer="muonclip", experts=4, topk=2)
    hidden, gradients, scores = noise((4, 16, 32), 1, device), [], []
    for each in (ALONE, mesh):
        torch.manual_seed(0)
        mixture = Mixture(settings, torch.nn.init.normal_, device, each)
        mixture(each.share_of(hidden))
        mixture.take_loss().backward()
        gradients.append(each.total(mixture.router.weight.grad))
        trainer = Trainer(Corpus.read(folder / "text"), settings, device, each)
        trainer.step()
        scores.append(trainer._optimizer.max_logit)
    assert gradients[0].norm() > 1e-4
    assert_near(gradients[1], gradients[0], 1e-3, "the router's gradient")
    torch.testing.assert_close(scores[1], scores[0], rtol=0.02, atol=0)


def test_the_experts_balance_and_the_largest_scores_cover_the_whole_batch(ranks, device, tmp_path):
    ranks(4)(balance_and_scores, tmp_path, device)


def restore_and_step(folder, device):
    saved = checkpoint.load(folder / "run" / "checkpoint.safetensors")
    device, mesh = on_mesh(device, Layout(data=2, tensor=2))
    trainer = Trainer(Corpus.read(folder / "text"), saved.settings, device, mesh)
    trainer.restore(saved.tensors)
    state = trainer.state()
    if mesh.rank == 0:
        torch.testing.assert_close(state, saved.tensors, rtol=0, atol=0, check_device=False)
    trainer.step()  # The first one also matches the ranks' modules.
    with Traffic() as traffic:
        trainer.step()

    def handed_to(op):
        return sum(message.bytes for message in traffic.messages if op in message.op and message.bytes > 4)

    def shard_bytes(module):
        return sum(4 * math.ceil(len(each) / 2) * each.shape[1:].numel() for each in module.parameters())

    assert handed_to("reduce_scatter") == 2 * shard_bytes(trainer.model)
    # Backward gathers the layers again, and keeps the embedding and the head.
    assert handed_to("allgather") == shard_bytes(trainer.model) + shard_bytes(trainer.model.layers)


def test_shards_hold_a_checkpoint_exactly_and_travel_as_four_bytes_a_parameter(train, ranks, device, tmp_path):
    train(1, f"{TINY} {STRIPED} --out run", 128 + signal.SIGTERM, stop_after=1)
    ranks(4)(restore_and_step, tmp_path, device)


@pytest.mark.parametrize(
    ("size", "flags", "message"),
    [
        (1, "--tensor-parallel 2", "--tensor-parallel 2 needs a multiple of 2 ranks, and this run has 1. Start"),
        (2, "--tensor-parallel 2 --context-parallel 2", "with --context-parallel 2 needs a multiple of 4 ranks"),
        (4, "--batch 6", "--batch 6 does not divide among 4 data-parallel ranks"),
        (4, "--context-parallel 4 --context 12", "--context 12 does not divide into two chunks"),
        (2, "--tensor-parallel 2 --heads 1", "--heads 1 does not divide among --tensor-parallel 2"),
        (2, "--tensor-parallel 2 --heads 2 --ffn 33", "--ffn 33 does not divide among --tensor-parallel 2"),
        (4, "--tensor-parallel 4 --model hyena", "--hidden 32 gives a short Hyena layer 2 filters"),
        (2, "--out text/run", "cannot make the folder text/run"),
        (2, "--resume", "--resume found no checkpoint"),
        (2, "--lr 1e30", "training diverged"),
    ],
)
def test_a_fault_is_one_line_on_every_rank(train, size, flags, message):
    for _, _, err in train(size, f"{TINY} {flags}", 1):
        *bar, line = err.splitlines()
        assert line.startswith("narrowgauge train: ")
        assert message in line
        assert not bar or "diverged" in message
    assert not any(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data gone", "on rank 1, gone does not exist"),
        ("--seed 1", "--seed is 0 on rank 0, but 1 on rank 1"),
        ("--context-parallel 2", "the layout is"),
    ],
)
def test_so_is_a_fault_of_one_rank(train, flags, message):
    assert all(message in err for _, _, err in train(2, TINY, 1, own_flags=("", flags)))


def test_a_save_that_fails_ends_every_rank_and_keeps_the_checkpoint(train):
    train(2, f"{TINY} --out run", 128 + signal.SIGTERM, stop_after=1)
    before = Path("run/checkpoint.safetensors").read_bytes()
    Path("run/.checkpoint.safetensors.partial").symlink_to("gone/file")
    assert all("cannot write run/checkpoint.safetensors" in err for _, _, err in train(2, "--resume --out run", 1))
    assert Path("run/checkpoint.safetensors").read_bytes() == before


LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def test_a_world_of_one_rank_which_on_a_gpu_has_nccl(train, device):
    flags = f"{TINY} {STRIPED} --experts 2 --optimizer muonclip"
    train(1, f"{flags} --out alone")
    launcher = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with mock.patch.dict(os.environ, launcher | LOOPBACK):
        ((_, out, _),) = train(1, f"{flags} --out rank")
    assert f"1 over {'nccl' if device == 'cuda' else 'gloo'}" in out
    assert not dist.is_initialized()
    assert_same_run("rank", "alone")


def test_torchrun(train, device):
    flags = f"{TINY} --recipe bf16 --model hyena --layers 3"
    train(1, f"{flags} --out alone")
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m narrowgauge train"
    path = os.pathsep.join([str(Path(narrowgauge.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, *f"{torchrun} {flags} --device {device} --context-parallel 2 --out ranks".split()],
        env=os.environ | LOOPBACK | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Held out") == 1
    assert "Warning" not in done.stderr
    assert sorted(os.listdir("ranks")) == FILES
    assert_same_run("ranks", "alone")
