import sys
from pathlib import Path

import pytest
from hypothesis.internal.conjecture import providers

sys.path.append(str(Path(__file__).parents[1] / "torch"))  # For the layers' harness.


@pytest.fixture(autouse=True)
def _same_cases_in_any_run(monkeypatch):
    """Hypothesis would also draw the constants of whatever modules other tests have imported."""
    monkeypatch.setattr(providers, "_get_local_constants", lambda: providers._local_constants)
