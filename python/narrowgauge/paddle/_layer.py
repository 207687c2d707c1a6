"""The bases of the layers: parameters, whether a parent may fuse one, and the state that a recipe needs."""

from collections import OrderedDict
from typing import Any

import paddle

from narrowgauge import _arguments, _modes, _sm_margins, _specs
from narrowgauge._delayed_scaling import SLOTS
from narrowgauge.paddle import _autocast, _stored_state
from narrowgauge.paddle._blocks import Blocks
from narrowgauge.paddle._scaling import ScalingState

# A `paddle.ParamAttr`, or whatever else `create_parameter` takes for one.
Attribute = Any

NATIVE = "transformer_engine"
_DTYPES = "float32", "float16", "bfloat16"


class Layer(paddle.nn.Layer):
    """With `backend="paddle"`, weights are [in, out] as Paddle's are, and nothing is quantized."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        paddle.jit.marker.force_dynamic(cls)  # `to_static` then breaks its graph around the layer.

    def __init__(self, backend: str, params_dtype: Any = None) -> None:
        dtype = str(paddle.get_default_dtype() if params_dtype is None else params_dtype).removeprefix("paddle.")
        op = next(kind.__name__ for kind in type(self).__mro__ if kind.__module__.startswith("narrowgauge."))
        _arguments.choose(op, "params_dtype", dtype, _DTYPES)
        _arguments.choose(op, "backend", backend, (NATIVE, "paddle"))
        super().__init__(dtype=dtype)
        self._op = op
        self.backend = backend
        self._sm_margins = _sm_margins.from_environment(op, "forward"), _sm_margins.from_environment(op, "backward")

    def _constant(self, size: int, value: float, attribute: Attribute = None) -> paddle.Tensor:
        """A vector that starts at `value` unless its attribute says otherwise. With False, it stays there."""
        attribute = paddle.ParamAttr(trainable=attribute) if isinstance(attribute, bool) else attribute
        return self.create_parameter([size], attribute, self._dtype, False, paddle.nn.initializer.Constant(value))

    def _start(self, x: paddle.Tensor, is_first_microbatch: bool | None = None, name: str = "the input") -> Blocks:
        return Blocks(self._op, name, x, self.backend == NATIVE, self._sm_margins, is_first_microbatch)

    def _may_fuse(self, child: Any, expected: type[Any]) -> bool:
        """Whether this layer may do a child's work in its own pass: nothing has replaced, wrapped or hooked it."""
        return (
            type(child) is expected
            and not (child._forward_pre_hooks or child._forward_post_hooks or "forward" in vars(child))
            and child.backend == self.backend
        )


class RecipeLayer(Layer):
    """A layer that has delayed scaling's state for so many `products`."""

    def __init__(self, products: int, backend: str, params_dtype: Any = None) -> None:
        super().__init__(backend, params_dtype)
        self._states = {way: ScalingState(slots * products) for way, slots in SLOTS.items()}
        self._trained_mode = _modes.PLAIN  # Of the last pass that may be recomputed.

    @property
    def fp8_meta(self) -> dict[str, ScalingState]:
        """Each has a `scale` and an `amax_history`."""
        return {f"scaling_{way}": state for way, state in self._states.items()}

    def _add_states(self, blocks: Blocks) -> tuple[_specs.ScaleState | None, ScalingState | None]:
        return blocks.add_states(self._states["fwd"], self._states["bwd"])

    def _check_recomputation(self, mode: _modes.Mode) -> None:
        """Refuses a pass inside `backward()` unless it is sure to repeat the first one."""
        if _autocast.current.tape is not None:
            return
        if not paddle.base.core.eager._is_run_in_backward():
            if self.training and mode is not self._trained_mode:
                self._trained_mode = mode
        elif mode.spec != self._trained_mode.spec or (mode.spec and mode.delayed):
            raise NotImplementedError(
                f"{self._op}: it is being recomputed by a function that does not restore its recipe and scales, which "
                "would give wrong gradients. Use narrowgauge.paddle.recompute."
            )

    def _state_dict_impl(
        self,
        destination: dict[str, Any] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        keep_vars: bool = True,
    ) -> Any:
        destination, prefix = OrderedDict() if destination is None else destination, structured_name_prefix
        if self.backend == NATIVE:
            # Paddle's loader is the caller that leaves hooks out.
            entries = _stored_state.entries(self._states) if use_hook else self._prepare_to_load(prefix)
            destination.update({prefix + key: tensor for key, tensor in entries.items()})
        return super()._state_dict_impl(
            destination, include_sublayers, prefix, include_non_persistable_buffer, use_hook, keep_vars
        )

    def _prepare_to_load(self, prefix: str) -> dict[str, paddle.Tensor]:
        return _stored_state.receivers(self._op, prefix, self._states)
