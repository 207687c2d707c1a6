import json
import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from narrowgauge.cli import main
from narrowgauge.cli.bench import baselines, block_rows, layer_rows, tiled_attention_rows, timing, workloads
from narrowgauge.cli.errors import UserError
from narrowgauge.recipe import DelayedScaling

TINY = baselines.LayerSize(hidden=64, ffn=96, heads=4, kv_heads=2, batch=1, length=16)


@pytest.fixture(autouse=True)
def tiny_rows(monkeypatch):
    monkeypatch.setattr(timing, "_ROUND_SECONDS", 0)
    monkeypatch.setattr(timing, "_ROUNDS", 3)
    rows = {
        "layer-delayed": partial(layer_rows.layers, TINY, DelayedScaling()),
        "layer-bf16": partial(layer_rows.layers, replace(TINY, gpt_style=True), None),
        "layer-graphed": partial(layer_rows.layers, TINY, DelayedScaling(), graphed=True),
        "host-linear": workloads.host_linear,
        "quantize": partial(workloads.quantize, 130, 72),
        "attention": partial(workloads.causal_attention, TINY),
        "attention-window": partial(workloads.causal_attention, TINY, window=3),
    }
    monkeypatch.setattr(workloads, "ROWS", rows)


def test_bench_replaces_only_the_rows_that_it_measures(tmp_path):
    path = tmp_path / "results.json"
    other = {"id": "other", "ms": 1.0}
    path.write_text(json.dumps({"rows": [{"id": "quantize", "ms": -1}, other]}))
    assert main(["bench", "--device", "cpu", "--json", str(path), "--commit", "abc", "layer-", "quant", "att"]) == 0
    rows = {row["id"]: row for row in json.loads(path.read_text())["rows"]}
    assert rows.pop("other") == other
    assert set(rows) == {"layer-delayed", "layer-bf16", "layer-graphed", "quantize", "attention", "attention-window"}
    for row in rows.values():
        assert min(row["ms"], row["baseline_ms"]) > 0
        assert row["spread"] >= 0
        assert (row["device"], row["commit"], row["torch"]) == ("cpu", "abc", torch.__version__)


def test_bench_does_not_time_a_wrong_result(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(baselines, "attention", lambda query, key, value: (query + key.sum() + value.sum()).flatten(2))
    assert main(["bench", "--device", "cpu", "--json", str(tmp_path / "results.json"), "attention"]) == 1
    assert "attention: the output is" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["block", "mxfp8", "nvfp4"])
def test_the_block_rows_check_their_results(name, device):
    row = getattr(block_rows, f"{name}_quantize")
    row(256, 128, torch.device(device)).ours()
    quantizer, check, traffic = row.args
    with pytest.raises(UserError, match="differ"):
        block_rows.quantize(quantizer, lambda x, ours: check(2 * x, ours), traffic, 256, 128, torch.device(device))


@pytest.mark.parametrize(
    "row",
    [
        partial(tiled_attention_rows.decode, replace(TINY, batch=2, length=300)),
        partial(tiled_attention_rows.training, TINY, torch.bfloat16),
        partial(tiled_attention_rows.training, replace(TINY, kv_heads=4), torch.float32),
    ],
    ids=["decode", "tiled", "fp32"],
)
def test_the_tiled_attention_rows_check_their_results(row, device, monkeypatch):
    row(torch.device(device)).ours()
    plain = tiled_attention_rows._plain
    monkeypatch.setattr(tiled_attention_rows, "_plain", lambda inputs, causal: 2 * plain(inputs, causal))
    with pytest.raises(UserError, match="the output is"):
        row(torch.device(device))


def test_bench_names_an_unknown_row(capsys):
    assert main(["bench", "--device", "cpu", "nothing"]) == 1
    assert "no row starts with 'nothing'" in capsys.readouterr().err


def test_bench_leaves_a_foreign_file_alone(tmp_path, capsys):
    path = tmp_path / "notes.json"
    path.write_text("[1, 2]")
    assert main(["bench", "--device", "cpu", "--json", str(path), "host"]) == 1
    assert "is not a results file" in capsys.readouterr().err
    assert path.read_text() == "[1, 2]"


def test_doctor_reports_each_device_and_recipe(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert torch.__version__ in report
    assert "libscipy_openblas.so" in report
    assert report.count("  delayed ") == 1 + torch.cuda.device_count()
    if torch.cuda.is_available():
        assert torch.cuda.get_device_name() in report
        assert re.search("attention     (pipelined CUDA kernel, or else )?cuDNN", report)
    else:
        assert "No GPU." in report
