"""The benchmark's modal rows check their results against PyTorch before they are timed."""

import pytest
import torch

import narrowgauge.torch as ng
from narrowgauge.cli.bench import modal_rows
from narrowgauge.cli.errors import UserError


@pytest.mark.parametrize(
    ("op", "row", "sizes"),
    [
        ("modal_mixer", modal_rows.mixer, (2, 16, 600)),
        ("implicit_filter", modal_rows.implicit_filter, (16, 600)),
        ("rearrange", modal_rows.rearrange, (2, 16, 24)),
    ],
)
def test_a_row_times_only_a_right_result(monkeypatch, op, row, sizes):
    row(*sizes, torch.device("cpu")).ours()
    right = getattr(ng, op)
    monkeypatch.setattr(ng, op, lambda *arguments, **options: 1.1 * right(*arguments, **options))
    with pytest.raises(UserError, match="This is a bug"):
        row(*sizes, torch.device("cpu"))
