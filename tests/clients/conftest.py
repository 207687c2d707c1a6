"""Real clients, as published, on the import paths that narrowgauge serves."""

import pytest

from narrowgauge import compat

compat.enable()


@pytest.fixture
def passes():
    """The native passes that run during the test. Several clients fall back to PyTorch in silence."""
    from support.passes import record_passes

    with record_passes() as recorded:
        yield recorded
