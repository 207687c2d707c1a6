"""DotProductAttention under a recipe with `fp8_dpa` or `fp8_mha`: its state, and its quantized tensors."""

from typing import Any

import torch

from narrowgauge import _arguments, _specs
from narrowgauge.torch import _autocast, _stored_state
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._plans import Inputs
from narrowgauge.torch._recipe_module import RecipeModule
from narrowgauge.torch.tensor import Float8CurrentScalingQuantizer, Float8Tensor, Float8TensorStorage
from narrowgauge.torch.tensor._stand_in import StandIn
from narrowgauge.torch.tensor.formats import dtype_name

_NAMES = "query_layer", "key_layer", "value_layer"


class Fp8AttentionModule(RecipeModule):
    """Its state is shaped like Transformer Engine's, for three products. src/layers/fp8_attention.h has the slots."""

    fp8_backward = True

    def __init__(self) -> None:
        super().__init__(3, None, torch.float32)

    def _follows(self, mode: _autocast.Mode) -> bool:
        """Traced code asks this, and not `_own_mode`: Dynamo cannot guard a mode that it also meets as `PLAIN`."""
        return mode.attention is not None

    def _own_mode(self, mode: _autocast.Mode) -> _autocast.Mode:
        return (mode.of_attention or mode) if self._follows(mode) else _autocast.PLAIN

    def _state_device(self) -> torch.device:
        """It may have no parameter to tell, so the state stays where it is until a pass moves it."""
        state = self.fp8_meta.get("scaling_fwd")
        device: torch.device = self._initial_device if state is None else state.scale.device
        return torch.device("cpu") if device.type == "meta" else device

    def _check_fp8_state(self, state: _stored_state.Fp8State) -> None:
        super()._check_fp8_state(_if_used(state))

    def _load_fp8_state(self, state: _stored_state.Fp8State, parameters: dict[str, Any]) -> None:
        super()._load_fp8_state(_if_used(state), parameters)

    def _describe_fp8(self, blocks: Blocks) -> _specs.Fp8Attention | None:
        mode = self._own_mode(blocks.mode)
        self._check_recomputation(mode)
        self._enter(mode, blocks.device)
        if mode.attention is None:
            return None
        state, backward_state = self._describe_states(blocks, mode)
        attention = mode.attention._replace(state=state)
        if not self.fp8_backward:
            return attention._replace(grad_output=_specs.UNQUANTIZED)
        if backward_state is None:
            return attention
        blocks.attention_states.append(backward_state)
        return attention._replace(state_index=len(blocks.attention_states) - 1)


def _if_used(state: _stored_state.Fp8State) -> _stored_state.Fp8State:
    """Transformer Engine saves scales for attention that never was FP8, too."""
    recipe = state.get("recipe")
    return state if "version" in state or getattr(recipe, "fp8_dpa", False) or getattr(recipe, "fp8_mha", False) else {}


def read_inputs(
    op: str,
    module: Fp8AttentionModule,
    mode: _autocast.Mode,
    heads: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    takes_codes: bool,
    fp8_output: bool,
) -> tuple[Inputs, tuple[Any, ...]]:
    """The pass's first tensors, and the fields of `_specs.AttentionPass` that say what is quantized, if anything."""
    quantizes = module._follows(mode) and mode.spec is not None
    if fp8_output is not False:
        _arguments.choose(op, "fp8_output", fp8_output, (False, True, None))
        if fp8_output and not quantizes:
            raise ValueError(
                f"{op}: fp8_output is True, but attention is not in FP8. Call it in an enabled autocast whose recipe "
                "has fp8_dpa=True or fp8_mha=True."
            )
    if not quantizes:
        return _inputs(op, *heads), ()
    found = [tensor._fp8_codes() if takes_codes and hasattr(tensor, "_fp8_codes") else None for tensor in heads]
    pairs = zip(heads, found, strict=True)
    inputs = _inputs(op, *[StandIn.apply(tensor) if codes else tensor for tensor, codes in pairs])  # type: ignore[no-untyped-call]
    described = [codes and _add_codes(inputs, name, *codes) for name, codes in zip(_NAMES, found, strict=True)]
    return inputs, (*described, bool(fp8_output))


def _inputs(op: str, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Inputs:
    inputs = Inputs(op, _NAMES[0], query)
    inputs.add(_NAMES[1], key)
    inputs.add(_NAMES[2], value)
    return inputs


def _add_codes(
    inputs: Inputs, name: str, data: torch.Tensor, dtype: torch.dtype, scale_inv: torch.Tensor
) -> _specs.Fp8Codes:
    return _specs.Fp8Codes(
        inputs.add(f"{name}'s codes", data), dtype_name(dtype), inputs.add(f"{name}'s scale", scale_inv)
    )


def with_quantized_output(results: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """Joins the stand-in that a pass returns first to the codes and scales that it returns last."""
    quantizer = Float8CurrentScalingQuantizer(torch.float8_e4m3fn, columnwise=False)
    storage = Float8TensorStorage(quantizer._spec(), results[0].shape)
    storage._fill(["rowwise"], iter(results[-3:]))
    return _StoodFor.apply(results[0], storage, quantizer), *results[1:-3]  # type: ignore[no-untyped-call]


class _StoodFor(torch.autograd.Function):
    """The quantized tensor whose gradient a stand-in takes."""

    @staticmethod
    def forward(ctx: Any, stand_in: torch.Tensor, storage: Float8TensorStorage, quantizer: Any) -> Float8Tensor:
        return Float8Tensor(storage, quantizer, stand_in.shape, stand_in.dtype, stand_in.device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, None, None
