"""`ranks(2)` and `ranks(4)` run a function on so many processes. With a GPU, they share it."""

import functools

import pytest

from support.caps import CAPS
from support.ranks import Ranks, afresh


@pytest.fixture(scope="session")
def _ranks_by_device(request):
    started = []

    @functools.cache
    def of_kind(device, size, backend):
        started.append(Ranks(size, CAPS.get(request.config.getoption("--cap"), ()), backend))
        return started[-1]

    yield of_kind
    for each in started:
        each.stop()


@pytest.fixture
def ranks(_ranks_by_device, request):
    device = request.getfixturevalue("device") if "device" in request.fixturenames else "cpu"
    return lambda size, backend="gloo": functools.partial(_ranks_by_device(device, size, backend), afresh)
