"""`ranks(2)` and `ranks(4)` run a function on so many processes. With a GPU, they share it."""

import functools
from pathlib import Path

import pytest

from support.caps import CAPS
from support.ranks import Ranks, afresh

HERE = Path(__file__).parent
# Each worker that runs these tests has eight ranks, and each rank a CUDA context. Sixteen workers' would fill a GPU.
MOST_WORKERS = 6
_started = {}  # By size and back end.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    with_ranks = [item for item in items if item.path.parent == HERE and "ranks" in item.fixturenames]
    for index, item in enumerate(with_ranks):
        item.add_marker(pytest.mark.xdist_group(f"ranks{index * MOST_WORKERS // len(with_ranks)}"))


def pytest_runtest_teardown(nextitem):
    if nextitem is None or nextitem.path.parent != HERE:
        for each in _started.values():
            each.stop()


@pytest.fixture
def ranks(request):
    def of_kind(size, backend="gloo"):
        cap = CAPS.get(request.config.getoption("--cap"), ())
        return functools.partial(_started.setdefault((size, backend), Ranks(size, cap, backend)), afresh)

    return of_kind
