"""`make_graphed_callables`, and what a caller needs that captures CUDA graphs by itself, as Megatron can."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from narrowgauge import _native
from narrowgauge._delayed_scaling import SLOTS
from narrowgauge.compat._missing import missing
from narrowgauge.recipe import Recipe
from narrowgauge.torch import _recorder
from narrowgauge.torch._recipe_module import RecipeModule
from narrowgauge.torch._scaling import ScalingState
from narrowgauge.torch.graphs import make_graphed_callables

__all__ = [
    "is_graph_capturing",
    "make_graphed_callables",
    "restore_fp8_tensors",
    "save_fp8_tensors",
    "set_capture_end",
    "set_capture_start",
]
__getattr__ = missing(__name__)

# For each module and direction: its scales and its history, or None if it has not run yet.
Saved = list[tuple[torch.Tensor, torch.Tensor] | None]


class _EveryMicrobatch:
    """A recorder of passes that suit any microbatch: they cache no weight, and add to `main_grad`."""

    def begin_pass(self, *_: Any) -> None:
        return None

    def add_cache(self, *_: Any) -> bool:
        return False

    # The caller itself saves, restores and updates the scales.
    add_product = add_state = defer_update = begin_pass


def set_capture_start() -> None:
    """The passes that this thread runs from now on are to be replayed."""
    _recorder.current.recorder = _EveryMicrobatch()
    _native.outdate_descriptions()


def set_capture_end() -> None:
    _recorder.current.recorder = None
    _native.outdate_descriptions()


def is_graph_capturing() -> bool:
    return _recorder.current.recorder is not None


def _states(modules: Iterable[torch.nn.Module]) -> Iterator[ScalingState | None]:
    for module in (inner for outer in modules for inner in outer.modules() if isinstance(inner, RecipeModule)):
        yield from (module.fp8_meta.get("scaling_" + way) for way in SLOTS)


def save_fp8_tensors(modules: Iterable[torch.nn.Module], recipe: Recipe | None) -> Saved:
    """Copies of delayed scaling's state in these modules, with histories of the length that `recipe` will give them."""
    saved: Saved = []
    for state in _states(modules):
        if state is not None and (length := getattr(recipe, "amax_history_len", None)):
            state.fit(length, state.scale.device)
        saved.append(None if state is None else (state.scale.clone(), state.amax_history.clone()))
    return saved


def restore_fp8_tensors(modules: Iterable[torch.nn.Module], fp8_tensors: Sequence[Any]) -> None:
    """In place, since graphs hold the addresses. State that has been made since then starts afresh."""
    states = list(_states(modules))
    if len(states) != len(fp8_tensors):
        raise ValueError(
            f"restore_fp8_tensors: fp8_tensors has {len(fp8_tensors)} entries, and these modules need {len(states)}. "
            "Pass what save_fp8_tensors returned for them."
        )
    for state, saved in zip(states, fp8_tensors, strict=True):
        if state is not None and saved is not None:
            state.scale.copy_(saved[0])
            state.amax_history.copy_(saved[1])
        elif state is not None:
            state.scale.fill_(1)
            state.amax_history.zero_()
