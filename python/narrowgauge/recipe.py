"""Recipes: immutable values that say how the operands of a layer's products are quantized."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, NamedTuple

from narrowgauge import _arguments, _specs

__all__ = ["DelayedScaling", "Float8CurrentScaling", "Format", "MMParams", "QParams", "Recipe"]


class _FormatHelper(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(Enum):
    """The number formats of forward and backward operands, by their largest values."""

    E2M1 = _FormatHelper(6, 6)
    E4M3 = _FormatHelper(448, 448)
    E5M2 = _FormatHelper(57344, 57344)
    HYBRID = _FormatHelper(448, 57344)


@dataclass(frozen=True)
class MMParams:
    """Without a split accumulator, FP8 tensor cores sum at reduced precision, and a little faster."""

    use_split_accumulator: bool = True


@dataclass(frozen=True)
class QParams:
    """How one operand gets its scale."""

    power_2_scale: bool = False
    amax_epsilon: float = 0.0
    random_hadamard_transform: bool = False
    stochastic_rounding: bool = False
    fp4_2d_quantization: bool = False

    def __post_init__(self) -> None:
        _arguments.number("QParams", "amax_epsilon", self.amax_epsilon, least=0)


_DEFAULT_QPARAMS = QParams(), QParams(power_2_scale=True)


class Recipe:
    """The base of all recipes."""

    fp8_format: Format
    fp8_dpa: bool
    fp8_mha: bool

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_per_tensor_scaling(self) -> bool:
        return self.delayed() or self.float8_current_scaling()

    def float8_block_scaling(self) -> bool:
        return False

    def mxfp8(self) -> bool:
        return False

    def nvfp4(self) -> bool:
        return False

    def custom(self) -> bool:
        return False

    def __post_init__(self) -> None:
        _arguments.choose(type(self).__name__, "fp8_format", self.fp8_format, (Format.HYBRID, Format.E4M3))
        _arguments.refuse(type(self).__name__, fp8_dpa=self.fp8_dpa, fp8_mha=self.fp8_mha)

    def _dtype(self, forward: bool) -> str:
        return "float8_e4m3fn" if forward or self.fp8_format is Format.E4M3 else "float8_e5m2"

    def _spec(self) -> _specs.Recipe:
        raise TypeError(f"autocast: recipe is {self!r}. Pass a DelayedScaling or a Float8CurrentScaling.")


@dataclass(frozen=True)
class DelayedScaling(Recipe):
    """One scale a tensor, from the amax that it had in earlier steps: `max / 2**margin / amax`.

    `amax_compute_algo` is "max", "most_recent" or a function of the history. `scaling_factor_compute_algo`, if
    given, is a function of (amax, scale, the format's max, this recipe) that returns the new scales.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: Literal["max", "most_recent"] | Callable[[Any], Any] = "max"
    scaling_factor_compute_algo: Callable[[Any, Any, float, "DelayedScaling"], Any] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        op = "DelayedScaling"
        _arguments.number(op, "margin", self.margin, -100, 100)
        _arguments.count(op, "amax_history_len", self.amax_history_len, least=1)
        if not callable(self.amax_compute_algo):
            _arguments.choose(op, "amax_compute_algo", self.amax_compute_algo, ("max", "most_recent"))
        _arguments.functions(op, scaling_factor_compute_algo=self.scaling_factor_compute_algo)

    def _spec(self) -> _specs.Recipe:
        forward, backward = (_specs.Quantizer("delayed", self._dtype(way)) for way in (True, False))
        return _specs.Recipe(forward, forward, backward, True, False, False)


@dataclass(frozen=True)
class Float8CurrentScaling(Recipe):
    """One scale a tensor, from its own amax. There is no state, and each tensor is read once more.

    The `fp8_quant_*` options default to `QParams(power_2_scale=use_power_2_scales)`.
    """

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = MMParams(use_split_accumulator=False)
    fp8_gemm_dgrad: MMParams = MMParams()
    fp8_gemm_wgrad: MMParams = MMParams()
    fp8_dpa: bool = False
    fp8_mha: bool = False
    fp8_quant_fwd_inp: QParams | None = field(default=None, kw_only=True)
    fp8_quant_fwd_weight: QParams | None = field(default=None, kw_only=True)
    fp8_quant_bwd_grad: QParams | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        op = "Float8CurrentScaling"
        for name in ("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad"):
            if not isinstance(getattr(self, name), MMParams):
                raise TypeError(f"{op}: {name} is {getattr(self, name)!r}. Pass an MMParams.")
        for name in ("fp8_quant_fwd_inp", "fp8_quant_fwd_weight", "fp8_quant_bwd_grad"):
            params = getattr(self, name)
            # A default that `dataclasses.replace` has carried over follows the new options.
            if params is None or any(params is default for default in _DEFAULT_QPARAMS):
                params = _DEFAULT_QPARAMS[bool(self.use_power_2_scales)]
            if not isinstance(params, QParams):
                raise TypeError(f"{op}: {name} is {params!r}. Pass a QParams.")
            for option in ("random_hadamard_transform", "stochastic_rounding", "fp4_2d_quantization"):
                _arguments.choose(op, f"{name}.{option}", getattr(params, option), (False,))
            object.__setattr__(self, name, params)

    def _spec(self) -> _specs.Recipe:
        def quantizer(params: QParams | None, forward: bool) -> _specs.Quantizer:
            assert params is not None
            return _specs.Quantizer(
                "current", self._dtype(forward), bool(params.power_2_scale), float(params.amax_epsilon)
            )

        return _specs.Recipe(
            quantizer(self.fp8_quant_fwd_inp, True),
            quantizer(self.fp8_quant_fwd_weight, True),
            quantizer(self.fp8_quant_bwd_grad, False),
            not self.fp8_gemm_fprop.use_split_accumulator,
            not self.fp8_gemm_dgrad.use_split_accumulator,
            not self.fp8_gemm_wgrad.use_split_accumulator,
        )
