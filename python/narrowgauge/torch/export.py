"""Export to ONNX, under Transformer Engine's names. Nothing here imports ONNX until a model is exported."""

import contextlib
import importlib.util
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from narrowgauge._specs import text
from narrowgauge.torch import _autocast, _onnx_mode
from narrowgauge.torch._tracing.operators import ops

__all__ = ["is_in_onnx_export_mode", "onnx_export", "te_translation_table"]


def is_in_onnx_export_mode() -> bool:
    """Whether this thread is inside `onnx_export(enabled=True)`."""
    return _onnx_mode.current.enabled


@contextlib.contextmanager
def onnx_export(enabled: bool = False) -> Iterator[None]:
    """For `torch.onnx.export(..., dynamo=True, custom_translation_table=te_translation_table)` to run in.

    Scale updates that earlier passes have left pending wait until after it. Where the exporter fails because
    narrowgauge refuses something, this raises the refusal in place of the exporter's report of an internal error.
    """
    if enabled:
        _require_onnx()
    mode, region = _onnx_mode.current, _autocast.current
    was_enabled, mode.enabled = mode.enabled, bool(enabled)
    pending = region.forward_states
    if enabled:
        region.forward_states = {}
    try:
        yield
    except Exception as error:
        if enabled and (refusal := _refusal_behind(error)):
            raise refusal from None
        raise
    finally:
        mode.enabled = was_enabled
        if enabled:
            region.forward_states = pending | region.forward_states


def _require_onnx() -> None:
    for package in ("onnx", "onnxscript"):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"onnx_export: the package {package} is not installed. Run pip install 'narrowgauge[onnx]'.",
                name=package,
            )


def _refusal_behind(error: BaseException) -> BaseException | None:
    cause = error.__cause__ if isinstance(error, torch.onnx.OnnxExporterError) else None
    while cause is not None:
        if isinstance(cause, torch.onnx.OnnxExporterError) and "op='narrowgauge.run" in str(cause).partition("\n")[0]:
            return ValueError(
                "onnx_export: the exporter has no translation of narrowgauge's operators. Pass it "
                "custom_translation_table=narrowgauge.torch.export.te_translation_table."
            )
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(cause.__traceback__)]
        is_ours = any(module.startswith("narrowgauge.") for module in modules)
        if is_ours and isinstance(cause, NotImplementedError | TypeError | ValueError):
            return cause
        cause = cause.__cause__
    return None


def _translate(outline: str, tensors: Sequence[Any], numbers: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
    """That of `torch.ops.narrowgauge.run`. The graph works out its own sizes."""
    import onnxscript.evaluator

    from narrowgauge._onnx import graph, passes

    described = text.from_text(outline)
    recorder: Any = onnxscript.evaluator.default()
    opset = getattr(onnxscript, f"opset{recorder.opset.version}")
    g = graph.Graph(opset, tensors, described.op, described.names)
    return passes.translate(g, described.work.spec, [layout.dtype for layout in described.outputs])


te_translation_table: dict[Callable[..., Any], Callable[..., Any]] = {ops.run.default: _translate}
