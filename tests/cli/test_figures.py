"""The figures in the docs are those of benchmarks/hopper.json. `python benchmarks/figures.py` makes them so."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
figures = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "figures.py")))
ROWS = figures.read_rows()


@pytest.mark.parametrize(
    ("path", "names"),
    [("docs/performance.md", ROWS), ("README.md", figures.HEADLINES.values())],
    ids=["docs", "readme"],
)
def test_a_page_has_each_of_its_rows_as_measured(path, names):
    page, cells_of = (ROOT / path).read_text(), figures.PAGES[path]
    assert figures.rewrite(page, cells_of, ROWS) == page
    for name in names:
        for key in ("ms", "baseline_ms"):
            assert figures.rewrite(page, cells_of, ROWS | {name: ROWS[name] | {key: 1234.5}}).count("1234.5") == 1, name


def test_a_line_gets_its_figures_and_its_gpu():
    header = "| Row | Baseline | Our time | Its time | Ratio | Floor |\n|---|---|---|---|---|---|\n"
    rows = {"layer-small-delayed": {"ms": 0.8, "baseline_ms": 2.0, "device": "NVIDIA H200"}}
    page = figures.rewrite(header + "| `layer-small-delayed` | Kept | | | | |", figures.reference_cells, rows)
    assert page == header + "| `layer-small-delayed`, on an H200 | Kept | 0.800 | 2.00 | 2.50 | 0.520 |"


def test_the_charts_have_every_row():
    charts = "".join((ROOT / path).read_text() for path in figures.CHARTS)
    assert [name for name, row in ROWS.items() if f">{name}{figures.other_gpu(row)}<" not in charts] == []
