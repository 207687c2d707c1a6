"""Recipes: immutable values that say how the operands of a layer's products are quantized."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from itertools import product
from typing import Any, Literal, NamedTuple, Self

from narrowgauge import _arguments, _formats, _specs

__all__ = [
    "CustomRecipe",
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "QParams",
    "Recipe",
]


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


_PRODUCTS = "fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad"
# Fields get these from factories: torch.compile cannot trace a constructor that has one as a parameter's default.
_FAST, _SPLIT = MMParams(use_split_accumulator=False), MMParams()
_OPERANDS = "fwd_inp", "fwd_weight", "bwd_grad"
_SCALE_OPTIONS = "power_2_scale", "amax_epsilon"
_FP4_OPTIONS = "random_hadamard_transform", "stochastic_rounding", "fp4_2d_quantization"
# The one object for each value that a recipe may fill in as a default. Building a recipe changes nothing global, since
# torch.compile may trace that, and it mistakes one new QParams for another as a dictionary's key.
_DEFAULTS = {flags: QParams(flags[0], 0.0, *flags[1:]) for flags in product((False, True), repeat=4)}


def _default(power_2: bool = False, hadamard: bool = False, stochastic: bool = False, square: bool = False) -> QParams:
    return _DEFAULTS[power_2, hadamard, stochastic, square]


class Recipe:
    """The base of all recipes.

    With `fp8_dpa`, attention's operands are FP8 too. `fp8_mha` includes that, and keeps them in FP8 between the
    products around it.
    """

    fp8_format: Format
    fp8_dpa: bool
    fp8_mha: bool

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Has torch.compile trace the constructor as written. It would otherwise pass the fields' defaults itself."""
        return object.__new__(cls)

    def __getstate__(self) -> dict[str, Any]:
        return _formats.stamped(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_formats.unstamped(self, state))

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_per_tensor_scaling(self) -> bool:
        return self.delayed() or self.float8_current_scaling()

    def float8_block_scaling(self) -> bool:
        return isinstance(self, Float8BlockScaling)

    def mxfp8(self) -> bool:
        return isinstance(self, MXFP8BlockScaling)

    def nvfp4(self) -> bool:
        return isinstance(self, NVFP4BlockScaling)

    def custom(self) -> bool:
        return isinstance(self, CustomRecipe)

    def __post_init__(self) -> None:
        _arguments.choose(type(self).__name__, "fp8_format", self.fp8_format, (Format.HYBRID, Format.E4M3))
        for name in ("fp8_dpa", "fp8_mha"):
            _arguments.choose(type(self).__name__, name, getattr(self, name), (False, True))

    def _dtype(self, forward: bool) -> str:
        return "float8_e4m3fn" if forward or self.fp8_format == Format.E4M3 else "float8_e5m2"

    def _spec(self) -> _specs.Recipe:
        raise TypeError(f"autocast: recipe is {self!r}. Pass one of the recipes in narrowgauge.recipe.")

    def _attention_recipe(self) -> "Recipe | None":
        """One that attention follows in this one's place, under `fp8_dpa` or `fp8_mha`."""
        return None

    def _attention_spec(self) -> _specs.Fp8Attention | None:
        """Attention has one scale a tensor. Recipes of other kinds give it current scaling."""
        if not (self.fp8_dpa or self.fp8_mha):
            return None
        if self.float8_per_tensor_scaling():
            forward, _, backward, *_ = self._spec()
        else:
            forward, backward = (_specs.Quantizer("current", self._dtype(way)) for way in (True, False))
        return _specs.Fp8Attention(forward, backward, bool(self.fp8_mha))

    def _check_products(self) -> None:
        for name in _PRODUCTS:
            if not isinstance(getattr(self, name), MMParams):
                raise TypeError(f"{type(self).__name__}: {name} is {getattr(self, name)!r}. Pass an MMParams.")

    def _fill_operands(self, prefix: str, defaults: Sequence[QParams], options: Collection[str]) -> list[QParams]:
        """Gives the operands that have no QParams their defaults, and lets the others set only `options`."""
        op, names = type(self).__name__, [f"{prefix}_quant_{operand}" for operand in _OPERANDS]
        for name, default in zip(names, defaults, strict=True):
            params = getattr(self, name)
            # A default that `dataclasses.replace` has carried over follows the new options.
            if params is None or any(params is other for other in _DEFAULTS.values()):
                params = default
            if not isinstance(params, QParams):
                raise TypeError(f"{op}: {name} is {params!r}. Pass a QParams.")
            for option in fields(params):
                if option.name not in options:
                    _arguments.choose(op, f"{name}.{option.name}", getattr(params, option.name), (option.default,))
            object.__setattr__(self, name, params)
        return [getattr(self, name) for name in names]

    def _fp8_quantizers(self, scaling: str) -> list[_specs.Quantizer]:
        operands = [(getattr(self, f"fp8_quant_{name}"), self._dtype(name.startswith("fwd"))) for name in _OPERANDS]
        return [
            _specs.Quantizer(scaling, dtype, bool(params.power_2_scale), float(params.amax_epsilon))
            for params, dtype in operands
        ]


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
    fp8_gemm_fprop: MMParams = field(default_factory=lambda: _FAST)
    fp8_gemm_dgrad: MMParams = field(default_factory=lambda: _SPLIT)
    fp8_gemm_wgrad: MMParams = field(default_factory=lambda: _SPLIT)
    fp8_dpa: bool = False
    fp8_mha: bool = False
    fp8_quant_fwd_inp: QParams | None = field(default=None, kw_only=True)
    fp8_quant_fwd_weight: QParams | None = field(default=None, kw_only=True)
    fp8_quant_bwd_grad: QParams | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_products()
        self._fill_operands("fp8", [_default(power_2=bool(self.use_power_2_scales))] * 3, _SCALE_OPTIONS)

    def _spec(self) -> _specs.Recipe:
        fprop, dgrad, wgrad = (not getattr(self, name).use_split_accumulator for name in _PRODUCTS)
        x, weight, gradient = self._fp8_quantizers("current")
        return _specs.Recipe(x, weight, gradient, fprop, dgrad, wgrad)


@dataclass(frozen=True)
class Float8BlockScaling(Recipe):
    """An FP32 scale for each block: 1x128 where an operand's `*_block_scaling_dim` is 1, and 128x128 where it is 2.

    Scales are powers of two unless `use_f32_scales`. The `fp8_quant_*` options default to QParams that say so.
    """

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = field(default_factory=lambda: _SPLIT)
    fp8_gemm_dgrad: MMParams = field(default_factory=lambda: _SPLIT)
    fp8_gemm_wgrad: MMParams = field(default_factory=lambda: _SPLIT)
    fp8_dpa: bool = False
    fp8_mha: bool = False
    fp8_quant_fwd_inp: QParams | None = field(default=None, kw_only=True)
    fp8_quant_fwd_weight: QParams | None = field(default=None, kw_only=True)
    fp8_quant_bwd_grad: QParams | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        op = "Float8BlockScaling"
        self._check_products()
        for name in _PRODUCTS:  # Each block's sum is scaled before it is added, so none can be kept running.
            _arguments.choose(op, f"{name}.use_split_accumulator", getattr(self, name).use_split_accumulator, (True,))
        for name, dim in self._dims().items():
            _arguments.choose(op, name, dim, (1, 2))
        squares = [name for name, dim in self._dims().items() if dim == 2]
        if len(squares) > 1:
            raise ValueError(
                f"{op}: {squares[0]} and {squares[1]} are both 2, but a product takes only one operand in "
                "128x128 blocks. Set one of them to 1."
            )
        self._fill_operands("fp8", [_default(power_2=not self.use_f32_scales)] * 3, _SCALE_OPTIONS)

    def _dims(self) -> dict[str, int]:
        names = "x_block_scaling_dim", "w_block_scaling_dim", "grad_block_scaling_dim"
        return {name: getattr(self, name) for name in names}

    def _spec(self) -> _specs.Recipe:
        pairs = zip(self._fp8_quantizers("block"), self._dims().values(), strict=True)
        x, weight, gradient = (quantizer._replace(square=dim == 2) for quantizer, dim in pairs)
        return _specs.Recipe(x, weight, gradient, False, False, False)


@dataclass(frozen=True)
class MXFP8BlockScaling(Recipe):
    """For each 32 elements, the least power of two that brings them into range. That rule has no `margin`."""

    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.margin != 0:
            raise ValueError(f"MXFP8BlockScaling: margin is {self.margin!r}, but MXFP8's scales have none. Pass 0.")

    def _spec(self) -> _specs.Recipe:
        forward, backward = (_specs.Quantizer("mxfp8", self._dtype(way)) for way in (True, False))
        return _specs.Recipe(forward, forward, backward, False, False, False)


@dataclass(frozen=True)
class NVFP4BlockScaling(Recipe):
    """Four-bit values, with an E4M3 scale for each 16 and an FP32 one for the tensor.

    Weights have 16x16 blocks, so that forward and backward see the same values; gradients are rounded
    stochastically; and the operands of the weight gradient pass through a random Hadamard transform. The `disable_*`
    options set the defaults of the `fp4_quant_*` ones.
    """

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    fp4_quant_fwd_inp: QParams | None = field(default=None, kw_only=True)
    fp4_quant_fwd_weight: QParams | None = field(default=None, kw_only=True)
    fp4_quant_bwd_grad: QParams | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        op = "NVFP4BlockScaling"
        _arguments.choose(op, "fp4_format", self.fp4_format, (Format.E2M1,))
        _arguments.choose(op, "fp8_format", self.fp8_format, (Format.E4M3,))
        super().__post_init__()
        rht = not self.disable_rht
        defaults = (
            _default(hadamard=rht),
            _default(square=not self.disable_2d_quantization),
            _default(hadamard=rht, stochastic=not self.disable_stochastic_rounding),
        )
        x, weight, gradient = self._fill_operands("fp4", defaults, _FP4_OPTIONS)
        # The transform must cancel in each product, and only the weight gradient's has two columnwise operands.
        name = "fp4_quant_{}.random_hadamard_transform".format
        _arguments.choose(op, name("fwd_weight"), weight.random_hadamard_transform, (False,))
        if bool(x.random_hadamard_transform) != bool(gradient.random_hadamard_transform):
            raise ValueError(
                f"{op}: {name('fwd_inp')} is {x.random_hadamard_transform} and {name('bwd_grad')} is "
                f"{gradient.random_hadamard_transform}, so the transform would not cancel. Make them equal."
            )
        for operand, params in (("fwd_inp", x), ("bwd_grad", gradient)):
            if params.random_hadamard_transform and params.fp4_2d_quantization:
                raise ValueError(
                    f"{op}: fp4_quant_{operand} has both random_hadamard_transform and fp4_2d_quantization, but "
                    "the orientations of a transformed tensor cannot share scales. Turn one off."
                )

    def _spec(self) -> _specs.Recipe:
        x, weight, gradient = (
            _specs.Quantizer(
                "nvfp4",
                "float4_e2m1fn",
                square=bool(params.fp4_2d_quantization),
                hadamard=bool(params.random_hadamard_transform),
                stochastic=bool(params.stochastic_rounding),
            )
            for params in (getattr(self, f"fp4_quant_{operand}") for operand in _OPERANDS)
        )
        return _specs.Recipe(x, weight, gradient, False, False, False)


@dataclass(frozen=True)
class CustomRecipe(Recipe):
    """Quantizers of the caller's choosing: `qfactory(role)` returns one, or None to leave an operand unquantized.

    Each product of each module calls it once for "linear_input", "linear_weight" and "linear_grad_output".
    `fp8_output` and `fp8_grad` ask for "linear_output" and "linear_grad_input".
    """

    qfactory: Callable[[str], Any]
    fp8_dpa: bool = False
    fp8_mha: bool = False
    fp8_format: Format = field(default=Format.HYBRID, init=False, repr=False)  # The quantizers decide.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.qfactory):
            raise TypeError(f"CustomRecipe: qfactory is {self.qfactory!r}. Pass a function of the role.")

    def _spec(self) -> _specs.Recipe:
        """That of a whole pass. Each product has its own."""
        return _specs.Recipe(_specs.UNQUANTIZED, _specs.UNQUANTIZED, _specs.UNQUANTIZED, False, False, False)

    @staticmethod
    def _product_spec(x: _specs.Quantizer, weight: _specs.Quantizer, gradient: _specs.Quantizer) -> _specs.Recipe:
        if weight.hadamard or x.hadamard != gradient.hadamard:
            raise ValueError(
                f"CustomRecipe: with_rht is {x.hadamard} for linear_input, {weight.hadamard} for linear_weight and "
                f"{gradient.hadamard} for linear_grad_output, so the transform would not cancel. Set it for both the "
                "first and the last, or for none."
            )
        return _specs.Recipe(x, weight, gradient, True, False, False)
