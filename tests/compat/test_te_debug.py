"""`transformer_engine.debug`, driven by nvdlfw-inspect."""

import importlib
from pathlib import Path

import pytest
import torch
import transformer_engine.debug.features
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.debug.pytorch.debug_state import TEDebugState

api = pytest.importorskip("nvdlfw_inspect.api")

CONFIGURATION = """
first:
  enabled: True
  layers:
    layer_name_regex_pattern: first
  transformer_engine:
    DisableFP8Layer:
      enabled: True
"""


MODULES = {
    "LogTensorStats": "log_tensor_stats",
    "LogFp8TensorStats": "log_fp8_tensor_stats",
    "DisableFP8GEMM": "disable_fp8_gemm",
    "DisableFP8Layer": "disable_fp8_layer",
    "PerTensorScaling": "per_tensor_scaling",
    "FakeQuant": "fake_quant",
}


def feature(name):
    return getattr(importlib.import_module(f"transformer_engine.debug.features.{MODULES[name]}"), name)


def test_a_feature_cannot_be_subclassed():
    with pytest.raises(NotImplementedError, match=r"^Mine: narrowgauge's layers .* CustomRecipe"):
        type("Mine", (feature("FakeQuant"),), {})


def test_the_features_folder_serves_a_configuration(device, tmp_path):
    (tmp_path / "debug.yaml").write_text(CONFIGURATION)
    x = torch.randn(8, 16, device=device)
    assert not TEDebugState.debug_enabled
    folder = Path(transformer_engine.debug.features.__file__).parent
    api.initialize(str(tmp_path / "debug.yaml"), feature_dirs=[str(folder)], log_dir=str(tmp_path))
    try:
        TEDebugState.initialize()
        assert TEDebugState.debug_enabled
        registered = importlib.import_module("nvdlfw_inspect.registry").Registry.data["transformer_engine"].features
        assert {name: type(each) for name, each in registered.items()} == {name: feature(name) for name in MODULES}
        first, second = (te.Linear(16, 16, bias=False, device=device, name=name) for name in ("first", "second"))
        with te.autocast(recipe=DelayedScaling()):
            errors = [(each(x) - x.double() @ each.weight.double().T).abs().max() for each in (first, second)]
    finally:
        api.end_debug()
    assert errors[0] < 1e-6 < 1e-3 < errors[1]
    assert not TEDebugState.debug_enabled
    assert TEDebugState.get_layer_count() + 1 == TEDebugState.get_layer_count()
