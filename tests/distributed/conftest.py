"""`ranks(2)` and `ranks(4)` run a function on so many processes. With a GPU, they share it."""

import functools

import pytest

from support.caps import CAPS
from support.ranks import Ranks


@pytest.fixture(scope="session")
def ranks(request):
    started = []

    @functools.cache
    def of_size(size):
        started.append(Ranks(size, CAPS.get(request.config.getoption("--cap"), ())))
        return started[-1]

    yield of_size
    for each in started:
        each.stop()
