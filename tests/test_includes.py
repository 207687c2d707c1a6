"""scripts/includes.py, on small trees."""

import runpy
from pathlib import Path

import pytest

faults = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "includes.py"))["faults"]


@pytest.mark.parametrize(
    ("file", "line", "fault"),
    [
        ("src/ops/a/a.cpp", '#include "runtime/program.h"', None),
        ("src/core/a.h", "#include <vector>", None),
        ("src/core/a.h", '#include "runtime/program.h"', "src/core/a.h:1: src/core may not include src/runtime"),
        ("src/core/a.cuh", '#  include "../runtime/program.h"', "src/core may not include src/runtime"),
        ("src/ops/a.cu", "#include <narrowgauge/core.h>", "src/ops may not include include/narrowgauge"),
        ("src/new/a.cpp", "", "src/new has no place in the order"),
    ],
)
def test_only_includes_that_point_up_are_named(file, line, fault, tmp_path):
    for name, text in {"src/runtime/program.h": "", "include/narrowgauge/core.h": "", file: line}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [fault in found for found in faults(tmp_path)] == [True] * bool(fault)
