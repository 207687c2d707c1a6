"""The base of the modules that run as blocks: it keeps their descriptions, and decides how a call runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _is_any_autocast_enabled, is_grad_enabled

from narrowgauge import _native, _specs
from narrowgauge.torch import _autocast, _recompute, _regions
from narrowgauge.torch._blocks import Blocks, Outdated
from narrowgauge.torch._call import (
    allows_tf32,
    autocast_dtype,
    goes_into_graph,
)
from narrowgauge.torch._compiler import only_inlined
from narrowgauge.torch._module import WatchedModule
from narrowgauge.torch._plans import Inputs, Slots
from narrowgauge.torch._tracing.handles import make_handle


class BlocksModule(WatchedModule):
    """A module that runs as blocks. It describes them again only when something that they depend on has changed."""

    _op: str

    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[tuple[bool | None, int], Blocks] = {}  # By is_first_microbatch and part.
        self._handle = make_handle(self)

    def _describe_blocks(self, blocks: Blocks, *options: Any) -> Sequence[_specs.Block]:
        raise NotImplementedError

    def _describe_pass(self, blocks: Blocks, dtype: str | None, tf32: bool, *options: Any) -> tuple[Any, ...]:
        return _specs.BlocksPass(0, tuple(self._describe_blocks(blocks, *options)), blocks.mode.spec, dtype, tf32)

    def _inputs(self, x: torch.Tensor) -> Inputs:
        return Inputs(self._op, "the input", x)

    @only_inlined
    def _run_blocks(
        self, inputs: Inputs, is_first_microbatch: bool | None, options: Slots = (), children: Slots = (), part: int = 0
    ) -> tuple[torch.Tensor, ...]:
        """`options` go to `_describe_blocks`, which may also read the attributes of this module and of `children`.

        A module that runs several passes in one call gives each a `part` of its own.
        """
        if goes_into_graph(self._op):
            from narrowgauge.torch._tracing import calls

            return calls.run_module(self, inputs, is_first_microbatch, options, part)
        x = inputs.tensors[0]
        dtype, differentiable = autocast_dtype(x) if _is_any_autocast_enabled() else None, is_grad_enabled()
        tf32 = allows_tf32(x.dtype, dtype)
        if (place := _regions.find()) and (record := place.take(self)) and record.options == options:
            return _recompute.run_again(place, self, record, inputs.tensors)
        mode, device = _autocast.current.mode, x.device
        conditions = id(self), mode, device, dtype, tf32, differentiable, place and place.phase, options, children
        is_first_microbatch = None if is_first_microbatch is None else bool(is_first_microbatch)
        blocks = self._blocks.get((is_first_microbatch, part))
        if blocks is None or blocks.conditions != (_native.generation, conditions):
            blocks = Blocks(self._op, inputs.names, device, is_first_microbatch)
            blocks.spec = self._describe_pass(blocks, dtype, tf32, *options)
            # A later microbatch that has to fill a cache uses it the next time.
            if is_first_microbatch or not any(product.store_cache for product in blocks.products):
                blocks.conditions = _native.generation, conditions
            self._blocks[is_first_microbatch, part] = blocks
        try:
            if place:
                return _recompute.run_first(place, self, blocks, inputs.tensors, options)
            return blocks(inputs.tensors, differentiable)
        except Outdated:
            blocks.conditions = None
        return self._run_blocks(inputs, is_first_microbatch, options, children, part)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_blocks": {}, "_handle": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_handle": make_handle(self)})
