"""The names under `transformer_engine.jax`.

signatures.txt records the parameters of Transformer Engine 2.11's wheel. `?` is a default that is no literal, and the
attention modules' `transpose_batch_sequence` has the False that its None turns into.
"""

import ast
import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest
import transformer_engine as te
import transformer_engine.jax
import transformer_engine_jax

RECORDS = re.split(r"\n(?! )", Path(__file__).with_name("signatures.txt").read_text().strip())
SIGNATURES = {name: items for name, *items in map(str.split, RECORDS)}
NAMES = {
    "": "NVTE_FP8_COLLECTION_NAME MeshResource autocast fp8_autocast update_collections flax quantize",
    ".flax": """DenseGeneral LayerNorm LayerNormDenseGeneral LayerNormMLP DotProductAttention MultiHeadAttention
        RelativePositionBiases TransformerLayer TransformerLayerType extend_logical_axis_rules""",
    ".quantize": "QuantizerFactory QuantizerSet QuantizeLayout ScalingMode ScaledTensor noop_quantizer_set autocast",
    ".cpp_extensions": "CollectiveOp CollectiveOpSet collective_gemm_bootstrap noop_collective_op_set",
    ".checkpoint_policies": "te_gemms_saveable dots_and_te_gemms_with_no_batch_dims checkpoint_dots_and_te_gemms",
}
MEMBERS = {
    "attention:AttnBiasType": "NO_BIAS PRE_SCALE_BIAS POST_SCALE_BIAS",
    "attention:AttnMaskType": """NO_MASK PADDING_MASK CAUSAL_MASK PADDING_CAUSAL_MASK CAUSAL_BOTTOM_RIGHT_MASK
        PADDING_CAUSAL_BOTTOM_RIGHT_MASK""",
    "attention:AttnSoftmaxType": "VANILLA_SOFTMAX OFF_BY_ONE_SOFTMAX LEARNABLE_SOFTMAX",
    "attention:QKVLayout": "BS3HD BSHD_BS2HD BSHD_BSHD_BSHD T3HD THD_T2HD THD_THD_THD",
    "attention:CPStrategy": "DEFAULT ALL_GATHER RING",
    "attention:ReorderStrategy": "DualChunkSwap Striped",
    "softmax:SoftmaxFusionType": "SCALED SCALED_MASKED SCALED_UPPER_TRIANG_MASKED",
    "flax:TransformerLayerType": "ENCODER DECODER",
    "quantize:ScalingMode": """NO_SCALING DELAYED_TENSOR_SCALING CURRENT_TENSOR_SCALING MXFP8_1D_SCALING
        NVFP4_1D_SCALING NVFP4_2D_SCALING""",
}


def served(name):
    return pkgutil.resolve_name(f"transformer_engine.jax.{name}")


@pytest.mark.parametrize("name", SIGNATURES)
def test_parameters_have_the_originals_names_order_and_defaults(name):
    ours = {key: each for key, each in inspect.signature(served(name)).parameters.items() if key != "self"}
    expected = [item.partition("=") for item in SIGNATURES[name]]
    names = [key for key, _, _ in expected]
    positional = names[: names.index("*")] if "*" in names else names
    assert [key for key, each in ours.items() if each.kind != each.KEYWORD_ONLY][: len(positional)] == positional
    for key, _, default in expected:
        if default == "?":
            assert ours[key].default is not inspect.Parameter.empty, key
        elif default:
            assert ours[key].default == ast.literal_eval(default), key
    assert all(each.default is not each.empty for key, each in ours.items() if key not in names)


@pytest.mark.parametrize("path", NAMES)
def test_packages_export_the_originals_names(path):
    module = importlib.import_module(f"transformer_engine.jax{path}")
    assert [name for name in NAMES[path].split() if not hasattr(module, name)] == []


@pytest.mark.parametrize("name", MEMBERS)
def test_enums_have_the_originals_members(name):
    assert set(MEMBERS[name].split()) <= served(name).__members__.keys()


def test_the_triton_lowering_takes_the_originals_arguments():
    pytest.importorskip("triton")
    keywords = dict.fromkeys(("grid", "input_output_aliases", "constexprs"))
    bound = inspect.signature(served("triton_extensions:triton_call_lowering")).bind(0, 1, 2, 3, **keywords)
    assert list(bound.arguments)[:4] == ["ctx", "kernel_fn", "array_args", "grid"]


@pytest.mark.parametrize("name", ["ep", "flax.module.Softmax", "cpp_extensions.gemm", "quantize.ScaledTensor2x"])
def test_a_name_that_is_not_offered_says_who_speaks(name):
    *path, last = name.split(".")
    with pytest.raises(AttributeError, match=f"narrowgauge serves .* does not offer transformer_engine.jax.{name}"):
        getattr(importlib.import_module(".".join(["transformer_engine.jax", *path])), last)


def test_the_native_module_reports_the_device():
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    capability = round(10 * float(gpus[0].compute_capability)) if gpus else 0
    assert transformer_engine_jax.get_device_compute_capability(0) == capability
    assert (transformer_engine_jax.get_cuda_version() >= 12000) == bool(gpus)
    assert (transformer_engine_jax.DType.kFloat8E4M3, transformer_engine_jax.DType.kFloat4E2M1) == (7, 10)
    with pytest.deprecated_call():
        is_native, reason = te.jax.quantize.is_fp8_available()
    assert (is_native, not reason) == (capability >= 89,) * 2
    with pytest.raises(ValueError, match="get_device_compute_capability: gpu_id is 99"):
        transformer_engine_jax.get_device_compute_capability(99)


def test_no_other_framework_is_imported():
    """Both projects are imported afresh, where importing another framework raises."""
    with mock.patch.dict(sys.modules, dict.fromkeys(("torch", "paddle", "tvm_ffi"))):
        for name in [name for name in sys.modules if name.startswith(("narrowgauge", "transformer_engine"))]:
            if name != "narrowgauge.jax._library":  # XLA's handlers are registered once.
                del sys.modules[name]
        with mock.patch.object(sys, "meta_path", [*sys.meta_path]):
            fresh = importlib.import_module("transformer_engine")
            with fresh.jax.autocast(True, fresh.common.recipe.MXFP8BlockScaling()):
                assert fresh.jax.quantize.QuantizerFactory.create_set().x.scaling_mode.name == "MXFP8_1D_SCALING"
    assert fresh.jax.flax.DenseGeneral is not te.jax.flax.DenseGeneral
