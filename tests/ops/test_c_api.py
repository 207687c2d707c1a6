"""What all entries share, the installed headers, and the entries whose kernels have tests of their own."""

import ctypes
import importlib.util
import math
import os
import re
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from support import c_api, fp8
from support.bounds import assert_same_bits, assert_within
from support.c_api import (
    CURRENT,
    PACKAGE,
    ApiError,
    AttentionOptions,
    CrossEntropyOptions,
    Operand,
    Output,
    Quantizer,
    describe,
    invoke,
    library,
    stream_of,
    written,
)
from support.layouts import blank, normal
from support.references import leaf

ROOT = Path(__file__).parents[2]
HEADERS = sorted((ROOT / "include" / "narrowgauge").glob("*.h"))
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{PACKAGE / 'include'}"]
DECLARATION = re.compile(r"^ng_status ng_(\w+)\(([^)]*)\)", re.MULTILINE)
ENTRIES = {name: parameters for path in HEADERS for name, parameters in DECLARATION.findall(path.read_text())}

# Each struct's members, as the first release laid them out.
STRUCTS = {
    "ng_quantizer": c_api.Quantizer,
    "ng_output": c_api.Output,
    "ng_operand": c_api.Operand,
    "ng_shard": c_api.Shard,
    "ng_scale_update_options": c_api.ScaleUpdateOptions,
    "ng_gemm_options": c_api.GemmOptions,
    "ng_groups": c_api.Groups,
    "ng_per_group": c_api.PerGroup,
    "ng_grouped_operand": c_api.GroupedOperand,
    "ng_grouped_gemm_options": c_api.GroupedGemmOptions,
    "ng_statistics_options": c_api.StatisticsOptions,
    "ng_norm_options": c_api.NormOptions,
    "ng_activation_options": c_api.ActivationOptions,
    "ng_rope_options": c_api.RopeOptions,
    "ng_qk_norm_tensors": c_api.QkNormTensors,
    "ng_qk_norm_options": c_api.QkNormOptions,
    "ng_softmax_options": c_api.SoftmaxOptions,
    "ng_router_options": c_api.RouterOptions,
    "ng_dropout_options": c_api.DropoutOptions,
    "ng_extents": c_api.Extents,
    "ng_attention_options": c_api.AttentionOptions,
    "ng_fp8_heads": c_api.Fp8Heads,
    "ng_cross_entropy_options": c_api.CrossEntropyOptions,
    "ng_tensor_list": c_api.TensorList,
    "ng_weights": c_api.Weights,
    "ng_step_options": c_api.StepOptions,
    "ng_newton_schulz": c_api.NewtonSchulz,
    "ng_projection": c_api.Projection,
    "ng_kv_cache_options": c_api.KvCacheOptions,
    "ng_conv_tensors": c_api.ConvTensors,
    "ng_conv_options": c_api.ConvOptions,
    "ng_conv_update_options": c_api.ConvUpdateOptions,
    "ng_b2b_tensors": c_api.B2bTensors,
    "ng_modal_mixer_tensors": c_api.ModalMixerTensors,
}


def compile_source(language, standard, source):
    command = ["cc", "-x", language, f"-std={standard}", *STRICT, "-fsyntax-only", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("header", HEADERS, ids=lambda path: path.name)
def test_each_installed_header_stands_alone_in_c99(header):
    compile_source("c", "c99", f"#include <narrowgauge/{header.name}>\n")


def test_struct_layouts_are_fixed_and_have_no_padding():
    declared = {name for path in HEADERS for name in re.findall(r"typedef struct (\w+)", path.read_text())}
    assert declared == STRUCTS.keys()
    lines = ["#include <narrowgauge/narrowgauge.h>"]
    for name, make in STRUCTS.items():
        end = 0
        for member, kind in make().layout._fields_:
            size = ctypes.sizeof(kind)
            lines += [f"static_assert(offsetof({name}, {member}) == {end} && sizeof({name}::{member}) == {size});"]
            end += size
        lines += [f"static_assert(sizeof({name}) == {end});"]
    compile_source("c++", "c++17", "\n".join(lines))


def test_the_example_builds_against_the_installed_library_and_runs(tmp_path):
    program, folder = tmp_path / "fp8_linear", PACKAGE / "lib"
    link = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lnarrowgauge", "-lm"]
    subprocess.run(["cc", "-std=c99", *STRICT, ROOT / "examples" / "fp8_linear.c", "-o", program, *link], check=True)

    openblas = Path(importlib.util.find_spec("scipy_openblas32").origin).with_name("lib")
    environment = os.environ | {"NARROWGAUGE_LIBRARY_PATH": str(openblas)}
    result = subprocess.run([program], env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    assert 0 < float(re.search(r"worst error is (\S+)", result.stdout)[1]) <= 1
    assert "ng_gemm: out has shape [24, 39]. Pass a tensor of shape [24, 40]." in result.stdout


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    major, minor, patch = map(int, version.split("."))
    assert library().ng_version() == major * 10**6 + minor * 10**3 + patch


@pytest.mark.parametrize("name", sorted(ENTRIES.keys() - {"limit_device"}))
def test_null_pointers_are_errors(name):
    arguments = [
        None if "*" in text or "ng_stream" in text else 0.0 if "double" in text else 1
        for text in ENTRIES[name].split(",")
    ]
    with pytest.raises(ApiError, match=rf"^ng_{name}: \w+ is NULL") as caught:
        invoke(name, *arguments)
    assert caught.value.status == c_api.INVALID_ARGUMENT


@pytest.mark.parametrize("size", [0, 80, 92, 2**40])
def test_a_struct_size_that_no_version_had(size):
    with pytest.raises(ApiError, match=f"y.struct_size is {size}. Set it to the struct's sizeof"):
        invoke("quantize", normal(8), Output(struct_size=size, plain=blank([8])), None)


def test_a_struct_from_a_later_version():
    later = c_api.struct(**dict(Output().layout._fields_[1:]), novelty=ctypes.c_int64)
    x, y = normal(8), blank([8])
    with pytest.raises(ApiError, match="y has 96 bytes, and sets a member past the 88") as caught:
        invoke("quantize", x, later(plain=y, novelty=1), None)
    assert caught.value.status == c_api.UNSUPPORTED
    invoke("quantize", x, later(plain=y), None)
    assert_same_bits(y, x)


def altered(tensor, **members):
    result = describe(tensor)
    for name, value in members.items():
        setattr(result, name, value)
    return result


def test_null_strides_mean_contiguous():
    x, y = normal(3, 5), blank([3, 5])
    invoke("quantize", altered(x, strides=None), Output(plain=altered(y, strides=None)), None)
    assert_same_bits(y, x)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"data": None}, r"x has shape \[4, 8\] but no memory"),
        ({"shape": None}, "x has ndim 2 and no valid shape"),
        ({"ndim": -1}, "x has ndim -1"),
        ({"shape": (ctypes.c_int64 * 2)(4, -8)}, "Sizes cannot be negative"),
        ({"byte_offset": 2}, "Align it to its element size, 4"),
        ({"bits": 64}, "x has dtype float64"),
        ({"lanes": 4}, "4 lanes"),
        ({"device_type": 7}, "x is on DLPack device type 7"),
    ],
)
def test_a_malformed_tensor(members, message):
    x = normal(4, 8)
    with pytest.raises(ApiError, match=f"^ng_quantize: .*{message}"):
        invoke("quantize", altered(x, **members), Output(plain=blank([4, 8])), None)


def test_tensors_on_two_devices():
    x, y = normal(8), blank([8])
    with pytest.raises(ApiError, match=r"y\.plain is on cuda:0, but the input is on cpu"):
        invoke("quantize", x, Output(plain=altered(y, device_type=2)), None)


def test_a_gpu_that_is_not_there():
    x = normal(8)
    with pytest.raises(ApiError, match=r"^ng_quantize: .*(NVIDIA driver|CUDA)"):
        invoke("quantize", altered(x, device_type=2, device_id=999), Output(plain=blank([8])), None)


def test_a_stream_with_cpu_tensors():
    with pytest.raises(ApiError, match="stream is 0x10, but the tensors are on the CPU"):
        invoke("quantize", normal(8), Output(plain=blank([8])), 16)


def test_outputs_that_share_memory(ng):
    memory = normal(40)
    with pytest.raises(ApiError, match=r"x and y\.plain share memory, and y\.plain is written"):
        ng.quantize(memory[:32], Output(plain=memory[8:]))
    with pytest.raises(ApiError, match=r"y\.plain and y\.column_sums share memory"):
        ng.quantize(normal(4, 8), Output(plain=memory[:32].view(4, 8), column_sums=memory[31:39]))
    ng.quantize(memory[0::2], Output(plain=written(memory[1::2])))
    assert_same_bits(memory[1::2], memory[0::2])


def test_scratch_memory_that_cannot_be_had():
    # No memory is read: the copy that gathers x's elements would take 2^59 bytes.
    x = normal(1).expand(2**30, 2**27)
    with pytest.raises(ApiError, match="ng_quantize: there is no room for scratch memory") as caught:
        invoke("quantize", x, Output(quantizer=Quantizer(amax=blank([1]))), None)
    assert caught.value.status == c_api.OUT_OF_MEMORY


@pytest.mark.parametrize(
    ("limits", "message"), [((75, 0), "compute_capability is 7.5"), ((0, 1024), "shared_memory is 1024")]
)
def test_bad_device_limits(limits, message):
    with pytest.raises(ApiError, match=message):
        invoke("limit_device", *limits)


def test_each_thread_has_its_own_error():
    def fail_elsewhere():
        before = library().ng_last_error()
        library().ng_gemm(None, None, None, None, None)
        return before, library().ng_last_error()

    library().ng_quantize(None, None, None)
    with ThreadPoolExecutor(1) as pool:
        before, after = pool.submit(fail_elsewhere).result()
    assert before == b""
    assert after.startswith(b"ng_gemm: a is NULL")
    assert library().ng_last_error().startswith(b"ng_quantize: x is NULL")


def test_threads_call_at_once(ng):
    def square(a):
        out = blank([16, 16])
        ng.gemm(Operand(data=a), Operand(data=a), None, out)
        return out

    matrices = [torch.randint(-9, 9, [16, 32]).float() for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for a, out in zip(matrices, pool.map(square, matrices), strict=True):
            assert_within(out, a.double() @ a.double().T, 0)


@pytest.mark.gpu
def test_all_work_goes_to_the_callers_stream_and_can_be_captured():
    x = torch.zeros(130, 136, dtype=torch.bfloat16, device="cuda")
    codes, scale = torch.zeros(130, 136, dtype=torch.uint8, device="cuda"), torch.zeros(1, device="cuda")
    output = Output(quantizer=Quantizer(scaling=CURRENT), rowwise=codes.view(fp8.E4M3), scale=scale)
    invoke("quantize", x, output, stream_of("cuda"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        invoke("quantize", x, output, stream_of("cuda"))
    for size in [8, 1]:
        values = normal(130, 136, dtype=torch.bfloat16, scale=size)
        x.copy_(values)
        graph.replay()
        assert scale.item() == fp8.current_scale(fp8.amax_of(values), fp8.E4M3)
        assert_same_bits(codes.cpu().view(fp8.E4M3), fp8.encode(values, scale.item(), fp8.E4M3))


# These check that each argument reaches its op. A wrong one changes the results by about their own size.
WIRING = 1e-4


@pytest.mark.parametrize("options", [{}, {"mask": 1, "scale": 0.4, "deterministic": 1}], ids=str)
def test_attention(ng, options):
    inputs = normal(2, 9, 4, 16), normal(2, 11, 2, 16), normal(2, 11, 2, 8)
    grad_out, out, log_sum_exp = normal(2, 9, 4, 8), blank([2, 9, 4, 8]), blank([2, 4, 9])
    gradients = [blank(tensor.shape) for tensor in inputs]

    ng.attention(*inputs, AttentionOptions(**options), out, log_sum_exp, None)
    ng.attention_backward(grad_out, *inputs, out, log_sum_exp, AttentionOptions(**options), *gradients, None, None)

    leaves = [leaf(tensor) for tensor in inputs]
    exact = F.scaled_dot_product_attention(
        *(tensor.transpose(1, 2) for tensor in leaves),
        is_causal="mask" in options,
        scale=options.get("scale"),
        enable_gqa=True,
    ).transpose(1, 2)
    assert_within(out, exact.detach(), WIRING)
    for ours, expected in zip(gradients, torch.autograd.grad(exact, leaves, grad_out.double()), strict=True):
        assert_within(ours, expected, WIRING)


def test_attention_dropout(ng):
    # With equal scores and the identity for values, the result is the matrix of weights.
    zeros, out = torch.zeros(1, 16, 1, 16), blank([1, 16, 1, 16])
    options = AttentionOptions(dropout=0.5, random_state=torch.tensor([3, 4]))
    ng.attention(zeros, zeros, torch.eye(16).view(1, 16, 1, 16), options, out, None, None)
    assert_within(out, (out > 0) / 8, WIRING)
    assert abs((out > 0).sum() - 128) < 32


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_cross_entropy(ng, reduction):
    logits, targets = normal(2, 3, 11), torch.tensor([[0, 10, 4], [7, 4, 1]])
    options = CrossEntropyOptions(reduction=int(reduction == "mean"), label_smoothing=0.25)
    shape, count = targets.shape if reduction == "none" else (), ctypes.c_int64()
    invoke("cross_entropy_statistics_count", logits, targets, options, count)
    loss, alone, statistics = blank(shape), blank(shape), blank([count.value])
    grad_loss, grad_logits = torch.randn(shape), blank(logits.shape)

    ng.cross_entropy(logits, targets, 4, options, alone, None)
    ng.cross_entropy(logits, targets, 4, options, loss, statistics)
    ng.cross_entropy_backward(grad_loss, logits, targets, statistics, 4, options, grad_logits)

    wide = leaf(logits)
    exact = F.cross_entropy(wide.mT, targets, ignore_index=4, reduction=reduction, label_smoothing=0.25)
    assert_within(loss, exact.detach(), WIRING)
    assert_same_bits(alone, loss)
    assert_within(grad_logits, torch.autograd.grad(exact, wide, grad_loss.double())[0], WIRING)


def test_bad_attention_and_cross_entropy_options(ng):
    x, targets = normal(1, 2, 1, 8), torch.zeros(1, 2, 1, dtype=torch.int64)
    with pytest.raises(ApiError, match=r"ng_attention: options\.mask is 3"):
        ng.attention(x, x, x, AttentionOptions(mask=3), blank(x.shape), None, None)
    with pytest.raises(ApiError, match="ng_attention: the softmax scale is inf"):
        ng.attention(x, x, x, AttentionOptions(scale=math.inf), blank(x.shape), None, None)
    with pytest.raises(ApiError, match=r"ng_cross_entropy: options\.reduction is 2"):
        ng.cross_entropy(x, targets, -1, CrossEntropyOptions(reduction=2), blank([]), None)
    with pytest.raises(ApiError, match=r"ng_cross_entropy: options\.reserved is 1"):
        ng.cross_entropy(x, targets, -1, CrossEntropyOptions(reserved=1), blank(targets.shape), None)
    with pytest.raises(ApiError, match=r"ng_cross_entropy: statistics has shape \[1\]"):
        ng.cross_entropy(x, targets, -1, None, blank(targets.shape), blank([1]))
