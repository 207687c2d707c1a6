"""Importing Paddle takes seconds. So collection does not, and one worker runs all the tests that need it."""

import functools
import importlib
import logging
import os
from unittest import mock

import pytest

ON_ONE_WORKER = pytest.mark.xdist_group("paddle")


@functools.cache
def load(name):
    """Undoes what the import would do to other tests: it sets OMP_NUM_THREADS, signal handlers and the root logger."""
    root = logging.getLogger()
    level, handlers = root.level, [*root.handlers]
    with mock.patch.dict(os.environ):
        pytest.importorskip("paddle").disable_signal_handler()
        module = importlib.import_module(name)
    root.setLevel(level)
    root.handlers = handlers
    return module
