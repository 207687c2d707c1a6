"""FusedAdam."""

from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge.torch.optimizers import _rules, _states
from narrowgauge.torch.optimizers._fused import FusedOptimizer
from narrowgauge.torch.optimizers._stateful import Group
from narrowgauge.torch.optimizers._states import MASTER, REMAINDER

_MOMENT_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.uint8


class FusedAdam(FusedOptimizer):
    """AdamW, or Adam with an L2 penalty if `adam_w_mode` is False. A group counts its steps in `group["step"]`.

    `master_weights` gives 16-bit parameters a master, which quantized ones always have. With
    `store_param_remainders`, that of a BF16 parameter is the parameter and 16 more bits. torch.uint8 stands for FP8
    as a moment's dtype. `capturable` keeps `lr` and `step` on the device, so that a CUDA graph can hold the step, and
    GradScaler can skip it without waiting. `max_grad_norm` clips the norm of all gradients, and leaves them unchanged.
    """

    _op = "FusedAdam"

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        op = self._op
        _arguments.refuse(op, amsgrad=amsgrad)
        _arguments.choose(op, "master_weight_dtype", master_weight_dtype, (torch.float32, torch.float16))
        _arguments.choose(op, "exp_avg_dtype", exp_avg_dtype, _MOMENT_DTYPES)
        _arguments.choose(op, "exp_avg_sq_dtype", exp_avg_sq_dtype, _MOMENT_DTYPES)
        if store_param_remainders and not (master_weights and master_weight_dtype == torch.float32):
            raise ValueError(
                f"{op}: store_param_remainders is True, but there are no FP32 masters to store that way. "
                "Pass master_weights=True and master_weight_dtype=torch.float32."
            )
        self.adam_w_mode = bool(adam_w_mode)
        self.capturable = bool(capturable)
        self.master_weights = bool(master_weights)
        self.master_weight_dtype = master_weight_dtype
        self.exp_avg_dtype = exp_avg_dtype
        self.exp_avg_sq_dtype = exp_avg_sq_dtype
        self.use_decoupled_grad = bool(use_decoupled_grad)
        self.store_param_remainders = bool(store_param_remainders)
        self.set_grad_none = set_grad_none
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay}, max_grad_norm)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A count on the host could not know that the device had skipped a step."""
        return self.capturable

    def _method(self, group: Group) -> _rules.Method:
        return _rules.adam(self._op, group, bool(self.adam_w_mode))

    def _dtype_of(self, param: torch.Tensor, name: str) -> torch.dtype:
        if name != MASTER:
            return self.exp_avg_dtype if name == "exp_avg" else self.exp_avg_sq_dtype
        splits = self.store_param_remainders and param.dtype == torch.bfloat16 and not _states.is_quantized(param)
        return REMAINDER if splits else self.master_weight_dtype

    def _holder_of(self, param: torch.Tensor, state_name: str) -> _states.State:
        """An FP32 parameter is its own master."""
        names = ("exp_avg", "exp_avg_sq", MASTER)
        state = self.state.get(param) or {}
        if state_name not in state:
            state = self._state_of(param, self._group_of(param))
        _arguments.choose(self._op, "state_name", state_name, names if self.master_weights else state.keys() & names)
        return state if state_name in state else {MASTER: param.detach()}

    def initialize_state(self, param: torch.Tensor, store_param_remainders: bool | None = None) -> None:
        """Starts the parameter's state afresh. The flag, if given, must agree with how its master is stored."""
        group = self._group_of(param)
        splits = self._dtype_of(param, MASTER) == REMAINDER
        if store_param_remainders is not None and param.dtype == torch.bfloat16 and not _states.is_quantized(param):
            _arguments.choose(self._op, "store_param_remainders", store_param_remainders, (splits,))
        self.state[param] = {}
        self._state_of(param, group)

    def get_unscaled_state(self, param: torch.Tensor, state_name: str) -> torch.Tensor:
        """The values of "exp_avg", "exp_avg_sq" or "master_param" in FP32; or a master's remainders, in int16."""
        values = _states.read(self._op, self._holder_of(param, state_name), state_name)
        return values if values.dtype == REMAINDER else values.float()

    def set_scaled_state(self, param: torch.Tensor, state_name: str, unscaled_state: torch.Tensor) -> None:
        """Stores what `get_unscaled_state` returns."""
        holder = self._holder_of(param, state_name)
        _states.write(self._op, holder, state_name, self._checked("param", param, state_name, unscaled_state))
