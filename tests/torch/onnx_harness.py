"""Exports many calls as one model, since most of an export's time is spent whatever the model holds."""

import warnings

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import torch
from layer_harness import quantizing

import narrowgauge.torch as ng
from narrowgauge.torch.export import te_translation_table


class Call(torch.nn.Module):
    """`function(module, inputs)` under a recipe. By default it calls the module on the input named x."""

    def __init__(self, module=None, function=lambda module, t: module(t["x"]), recipe=None):
        super().__init__()
        self.module, self.function, self.recipe = module, function, recipe

    def forward(self, inputs):
        with quantizing(self.recipe):
            results = self.function(self.module, inputs)
        return flattened(results)


class Calls(torch.nn.ModuleDict):
    def forward(self, inputs):
        return {name: call(inputs) for name, call in self.items()}


def flattened(results):
    return [leaf for part in results for leaf in flattened(part)] if isinstance(results, tuple | list) else [results]


def export(model, inputs, **options):
    with ng.onnx_export(enabled=True):
        options = {"custom_translation_table": te_translation_table, "verbose": False} | options
        return torch.onnx.export(model, (), kwargs={"inputs": inputs}, dynamo=True, **options)


def to_numpy(tensor):
    tensor = tensor.detach().cpu()
    return tensor.float().numpy().astype(ml_dtypes.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def in_onnxruntime(proto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if [*map(int, onnxruntime.__version__.split(".")[:2])] < [1, 32]:  # It would fuse float8 into an int8 product.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _dynamic_axes(make, sizes):
    """An axis that is one of the sizes plus a constant shares that size's `Dim`."""
    inputs = make(*sizes)
    axes = {name: {} for name in inputs}
    for index, size in enumerate(sizes):
        dim = torch.export.Dim(f"size{index}")
        for name, grown in make(*sizes[:index], size + 1, *sizes[index + 1 :]).items():
            for axis, (before, after) in enumerate(zip(inputs[name].shape, grown.shape, strict=True)):
                if after != before:
                    shared = dim if before == size else dim + (before - size)
                    axes[name][axis] = shared if after == before + 1 else torch.export.Dim(name)
    return axes


class Exported:
    """Calls that are exported on the inputs `make(*sizes)`. Each axis that follows the sizes is dynamic."""

    def __init__(self, calls, make, sizes, runtime=in_onnxruntime, **options):
        self.model, self.make = Calls(calls).eval().requires_grad_(False), make
        inputs, dynamic = make(*sizes), _dynamic_axes(make, sizes)
        self.proto = export(
            self.model, inputs, dynamic_shapes={"inputs": dynamic}, input_names=[*inputs], **options
        ).model_proto
        onnx.checker.check_model(self.proto, full_check=True)
        self._session = runtime(self.proto)
        self._results = {}

    def results(self, name, *sizes):
        """Pairs of the file's output and the model's own."""
        if sizes not in self._results:
            inputs = self.make(*sizes)
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                outputs = iter(self._session.run(None, {key: to_numpy(x) for key, x in inputs.items()}))
            with torch.no_grad():
                own = self.model(inputs)
            self._results[sizes] = {key: [(_as(next(outputs), y), y.cpu()) for y in ys] for key, ys in own.items()}
        return self._results[sizes][name]


def _as(array, like):
    assert (array.dtype, array.shape) == (to_numpy(like).dtype, like.shape)
    return torch.from_numpy(array.astype(np.float32)).to(like.dtype)
