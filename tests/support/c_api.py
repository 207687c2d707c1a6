"""The C API through ctypes.

Tests build their tensors on the CPU. `Api(device).quantize(x, output)` moves their memory to the device byte
for byte, calls `ng_quantize` there and brings the memory back. It then checks that nothing changed but the
elements of tensors that were marked as written, and that nothing at all changed if the call failed.
"""

import ctypes
import functools
import importlib
from ctypes import c_double, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path

import torch

import narrowgauge

PACKAGE = Path(narrowgauge.__file__).parent

INVALID_ARGUMENT, UNSUPPORTED, MISSING_LIBRARY, RUNTIME_ERROR, OUT_OF_MEMORY = range(1, 6)
DELAYED, CURRENT, BLOCK, MXFP8, NVFP4 = range(1, 6)

DLPACK_CODES = {
    torch.int16: 0,
    torch.int32: 0,
    torch.int64: 0,
    torch.uint8: 1,
    torch.float16: 2,
    torch.float32: 2,
    torch.float64: 2,
    torch.bfloat16: 4,
    torch.bool: 6,
    torch.float8_e4m3fn: 10,
    torch.float8_e5m2: 12,
}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


@dataclass
class Struct:
    """One of the API's structs, with Python values for members."""

    layout: type
    members: dict


def struct(**fields):
    members = [("struct_size", c_size_t), *fields.items()]
    layout = type("Layout", (ctypes.Structure,), {"_fields_": members})
    return lambda **values: Struct(layout, {"struct_size": ctypes.sizeof(layout), **values})


def pointers(names):
    return dict.fromkeys(names.split(), c_void_p)


def integers(names):
    return dict.fromkeys(names.split(), c_int32)


Quantizer = struct(
    **pointers("scale amax"),
    **integers("scaling power_of_two"),
    amax_epsilon=c_double,
    square_blocks=c_int64,
    **pointers("hadamard_amax random_state"),
)
Output = struct(
    **pointers("plain quantizer rowwise columnwise scale scale_inv column_sums"),
    padded=c_int64,
    **pointers("rowwise_scale_inv columnwise_scale_inv"),
)
Operand = struct(**pointers("data scale_inv"), **integers("scaling square_blocks"), power_of_two=c_int64, amax=c_void_p)
Shard = struct(values=c_void_p, start=c_int64, rows=c_int64, cols=c_int64, **integers("rounding columnwise"))
ScaleUpdateOptions = struct(**integers("format amax_rule"), margin=c_double)
GemmOptions = struct(**pointers("bias addend"), **integers("fast_accumulation tf32"))
Groups = struct(count=c_int64, rows=c_int64, **pointers("host_counts counts"))
PerGroup = struct(**pointers("stacked parts"))
GroupedOperand = struct(**pointers("groups values matrices"), columnwise=c_int64)
GroupedGemmOptions = struct(bias=c_void_p, **integers("accumulate fast_accumulation"))
StatisticsOptions = struct(
    **pointers("groups codes"), **integers("columnwise hadamard"), block_rows=c_int64, block_cols=c_int64
)
NormOptions = struct(**integers("zero_centered_gamma sm_margin"))
ActivationOptions = struct(limit=c_double, alpha=c_double)
RopeOptions = struct(
    **integers("interleaved sequence_first kv_heads grouped"),
    **pointers("key_angles start_positions cu_seqlens cu_lengths"),
    **integers("cp_size cp_rank"),
)
QkNormTensors = struct(**pointers("query_gamma query_beta key_gamma key_beta"))
QkNormOptions = struct(**integers("norm zero_centered_gamma"), before_rope=c_int64, **pointers("parameters rope"))
SoftmaxOptions = struct(**integers("causality reserved"), **pointers("mask offsets"))
RouterOptions = struct(
    **integers("score_function weighting"), num_groups=c_int64, group_topk=c_int64, expert_bias=c_void_p
)
DropoutOptions = struct(
    probability=c_double, random_state=c_void_p, path_probability=c_double, sequence_first=c_int64, cu_seqlens=c_void_p
)
Extents = struct(**pointers("lengths cumulative padding starts"), longest=c_int64)
AttentionOptions = struct(
    **integers("mask deterministic"),
    scale=c_double,
    dropout=c_double,
    random_state=c_void_p,
    window_left=c_int64,
    window_right=c_int64,
    **pointers("query_extents key_extents page_table hidden bias alibi_slopes sink_logits"),
    **integers("bottom_right bias_before_scale alibi has_sink wants_max_logit backend"),
    splits=c_int64,
    diagonal_shifts=c_void_p,
)
Fp8Heads = struct(**pointers("values quantizer codes scale_inv"))
CrossEntropyOptions = struct(**integers("reduction reserved"), label_smoothing=c_double)
TensorList = struct(count=c_int64, **pointers("tensors scales"))
Weights = struct(**pointers("gradients parameters masters remainders first_moments second_moments"))
StepOptions = struct(
    weight_decay=c_double,
    **integers("decoupled_decay bias_correction nesterov first_run"),
    step=c_int64,
    **pointers("step_count lr skip inverse_scale gradient_norm"),
    max_grad_norm=c_double,
)
NewtonSchulz = struct(a=c_double, b=c_double, c=c_double, eps=c_double, **integers("steps rate"))
Projection = struct(
    **pointers("tensor max_logit"),
    **dict.fromkeys(["kv_heads", "head_size", "query_row", "query_stride", "key_row", "key_stride"], c_int64),
)
KvCacheOptions = struct(**pointers("page_table starts"))
ConvTensors = struct(**pointers("x weight bias initial_state"))
ConvOptions = struct(**integers("activation reserved"), **pointers("seq_idx cu_seqlens"))
ConvUpdateOptions = struct(**integers("activation reserved"), **pointers("bias positions state_indices"))
B2bTensors = struct(**pointers("x projection_weight mixer_weight skip initial_state"))
ModalMixerTensors = struct(**pointers("x projection_weight log_poles residues skip initial_history initial_modes"))


@dataclass
class Flipped:
    """A tensor with its first axis reversed by a negative stride, which torch cannot express."""

    tensor: torch.Tensor


class ApiError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


@functools.cache
def library():
    importlib.import_module("narrowgauge._native")  # It says where the wheels of OpenBLAS and CUDA are.
    loaded = ctypes.CDLL(str(PACKAGE / "lib" / "libnarrowgauge.so"))
    loaded.ng_last_error.restype = ctypes.c_char_p
    return loaded


def storage_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def describe(tensor, memory=None):
    """The DLTensor of `tensor`, or of the same view of `memory`, which is a copy of its storage."""
    memory = tensor if memory is None else memory
    return DLTensor(
        data=memory.untyped_storage().data_ptr(),
        device_type=2 if memory.is_cuda else 1,
        device_id=memory.device.index or 0,
        ndim=tensor.dim(),
        code=DLPACK_CODES[tensor.dtype],
        bits=8 * tensor.itemsize,
        lanes=1,
        shape=(c_int64 * tensor.dim())(*tensor.shape),
        strides=(c_int64 * tensor.dim())(*tensor.stride()),
        byte_offset=tensor.storage_offset() * tensor.itemsize,
    )


def invoke(name, *arguments, describe=describe):
    """Calls ng_`name` with exactly these arguments, on the tensors where they lie."""
    alive = []

    def address(value):
        if value is None:
            return None
        if isinstance(value, torch.Tensor):
            value = describe(value)
        elif isinstance(value, Flipped):
            tensor, value = value.tensor, describe(value.tensor)
            value.byte_offset += (len(tensor) - 1) * tensor.stride(0) * tensor.itemsize
            value.strides[0] *= -1
        elif isinstance(value, ctypes.Array):
            pass
        elif isinstance(value, list):
            value = (c_void_p * len(value))(*map(address, value))
        elif isinstance(value, Struct):
            members = {k: v if isinstance(v, int | float) else address(v) for k, v in value.members.items()}
            assert members.keys() <= dict(value.layout._fields_).keys()
            value = value.layout(**members)
        alive.append(value)
        return ctypes.addressof(value)

    def convert(value):
        if isinstance(value, int | float):
            return c_double(value) if isinstance(value, float) else c_int64(value)
        return c_void_p(address(value))

    status = getattr(library(), f"ng_{name}")(*map(convert, arguments))
    if status != 0:
        raise ApiError(status, library().ng_last_error().decode())


def stream_of(device):
    return torch.cuda.current_stream().cuda_stream if device == "cuda" else None


def written(tensor):
    """Marks a tensor whose elements a call may change."""
    tensor.is_written = True
    return tensor


class Mirror:
    """Copies, on one device, of the storages of a call's tensors."""

    def __init__(self, device):
        self.device = device
        self.storages = {}

    def describe(self, tensor):
        key = tensor.untyped_storage().data_ptr()
        if key not in self.storages:
            before = storage_bytes(tensor)
            self.storages[key] = before, before.to(self.device, copy=True), []
        _, memory, outputs = self.storages[key]
        if getattr(tensor, "is_written", False):
            outputs.append(tensor)
        return describe(tensor, memory)

    def run(self, name, arguments):
        """Returns each storage with its new bytes."""
        try:
            invoke(name, *arguments, stream_of(self.device), describe=self.describe)
        except ApiError:
            for before, memory, _ in self.storages.values():
                assert torch.equal(before, memory.cpu()), f"ng_{name} failed, but changed memory"
            raise
        results = []
        for before, memory, outputs in self.storages.values():
            after = memory.cpu()
            changed = after != before
            for tensor in outputs:
                size = tensor.itemsize
                strides = [stride * size for stride in tensor.stride()]
                changed.as_strided([*tensor.shape, size], [*strides, 1], tensor.storage_offset() * size).zero_()
            assert not changed.any(), f"ng_{name} wrote byte {changed.nonzero()[0].item()}, outside its outputs"
            results.append((before, after))
        return results


@dataclass(frozen=True)
class Api:
    device: str
    same_as_cpu: bool = False

    @property
    def bitwise(self):
        """The API for kernels that must give the bits of their CPU twins, which it runs too on a GPU."""
        return Api(self.device, same_as_cpu=self.device != "cpu")

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments: self._call(name, arguments)

    def _call(self, name, arguments):
        results = Mirror(self.device).run(name, arguments)
        if self.same_as_cpu:
            for (_, ours), (_, twins) in zip(results, Mirror("cpu").run(name, arguments), strict=True):
                assert torch.equal(ours, twins), f"ng_{name} is not its CPU twin in {(ours != twins).sum()} bytes"
        for storage, after in results:
            storage.copy_(after)
