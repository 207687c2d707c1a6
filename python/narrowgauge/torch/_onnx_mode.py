"""What describing a pass knows of an export to ONNX, which must leave the model as it finds it."""

import contextlib
import copy
import threading
from collections.abc import Iterator

import torch

from narrowgauge.torch._recipe_module import RecipeModule
from narrowgauge.torch.tensor import QuantizedTensor


class _Thread(threading.local):
    enabled = False


current = _Thread()


def is_exporting() -> bool:
    return torch.compiler.is_exporting() and (current.enabled or torch.onnx.is_in_onnx_export())


def refuse_writes(op: str, name: str) -> None:
    if is_exporting():
        raise NotImplementedError(
            f"{op}: it changes {name} in place, which cannot be exported to ONNX. Use an op that returns its result."
        )


def _check_frozen(member: RecipeModule) -> None:
    """The exporter makes a parameter of a quantized weight's bytes, which could not require a gradient."""
    for name, weight in member.named_parameters(recurse=False):
        if isinstance(weight, QuantizedTensor) and weight.requires_grad:
            raise ValueError(
                f"{member._op}: {name} is kept quantized and requires a gradient, which PyTorch's ONNX exporter does "
                "not allow. Call requires_grad_(False) on the model first."
            )


@contextlib.contextmanager
def keeping_state(module: torch.nn.Module) -> Iterator[None]:
    """Within it, a pass that is exported to ONNX notes its recipe and fits its scales in copies of `fp8_meta`."""
    if not is_exporting():
        yield
        return
    members = [each for each in module.modules() if isinstance(each, RecipeModule)]
    saved = [dict(vars(member)) for member in members]
    for member in members:
        _check_frozen(member)
    for member in members:
        meta = {key: copy.copy(item) if key.startswith("scaling_") else item for key, item in member.fp8_meta.items()}
        vars(member)["fp8_meta"] = meta
    try:
        yield
        for member, before in zip(members, saved, strict=True):
            if member.fp8 and "scaling_fwd" in member.fp8_meta.keys() - before["fp8_meta"].keys():
                raise ValueError(
                    f"{member._op}: it is exported under DelayedScaling, but has no scales yet. Run it once under "
                    "that recipe, or load a checkpoint that has them."
                )
    finally:
        for member, before in zip(members, saved, strict=True):
            vars(member).update(before)
