"""The manual's Python runs as it is printed. support/manual.py lists the marks of the blocks that run elsewhere."""

import contextlib
import functools
import os
from unittest import mock

import jax
import pytest
import torch
import torch.distributed as dist

from support import manual
from support.ranks import Ranks, afresh

HAS_GPU = torch.cuda.is_available()


def pages_that_need(needs):
    return [page for page in manual.PAGES if manual.blocks(page, "python", needs)]


def without_inductor():
    """It would spend seconds in a C++ compiler. tests/torch/test_compile_layers.py covers it."""
    return mock.patch.object(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))


@contextlib.contextmanager
def on_cpu_devices():
    cpus = jax.devices("cpu")
    make_mesh = functools.partial(jax.make_mesh, devices=cpus)
    with jax.default_device(cpus[0]), mock.patch.object(jax, "make_mesh", make_mesh):
        yield


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.gpu] * HAS_GPU) for page in pages_that_need("") if page != "docs/paddle.md"],
)
def test_a_page_runs(page, tmp_path, monkeypatch):
    """Paddle's page runs in tests/paddlepaddle. A mesh needs more devices than a machine with one GPU has."""
    monkeypatch.chdir(tmp_path)
    uses_jax = "import jax" in manual.blocks(page, "python")[0].text
    on_gpu = jax.default_backend() == "gpu" if uses_jax else HAS_GPU
    place = on_cpu_devices() if page == "docs/jax-sharding.md" else contextlib.nullcontext()
    with place, without_inductor():
        manual.run(page, "", *["gpu"] * on_gpu)


def run_on_a_rank(page, folder):
    """The rank has its process group already. It has not yet looked for a GPU, and NCCL would need four."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.chdir(folder)
    with mock.patch.object(dist, "init_process_group"), without_inductor():
        afresh(manual.run, page, "ranks")


@pytest.fixture(scope="module")
def four_ranks():
    ranks = Ranks(4)
    yield ranks
    ranks.stop()


@pytest.mark.xdist_group("ranks0")
@pytest.mark.parametrize("page", pages_that_need("ranks"))
def test_a_page_runs_on_ranks(page, four_ranks, tmp_path):
    four_ranks(run_on_a_rank, page, tmp_path)


def test_every_block_compiles_and_has_a_place_to_run():
    blocks = [block for page in manual.PAGES for block in manual.blocks(page, "python")]
    assert {block.needs for block in blocks} == set(manual.NEEDS)
    assert [block.page for block in blocks if block.needs in ("compat", "download")] == ["docs/migrating.md"] * 2
    assert [block.page for block in blocks if block.needs == "fleet"] == ["docs/paddle.md"]
    for block in blocks:
        block.compile()
