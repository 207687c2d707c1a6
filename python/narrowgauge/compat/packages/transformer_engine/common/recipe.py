"""narrowgauge's recipes, as subclasses that drop unknown keywords and are pickled under this module's name."""

import dataclasses
import functools
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from narrowgauge import recipe as _ours
from narrowgauge.compat import _environment
from narrowgauge.compat._missing import missing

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
__getattr__ = missing(__name__)

_Kind = TypeVar("_Kind", bound=type)


class _FormatHelper(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(Enum):
    """An enum cannot be subclassed, so its members equal those of narrowgauge's."""

    E2M1 = _FormatHelper(*_ours.Format.E2M1.value)
    E4M3 = _FormatHelper(*_ours.Format.E4M3.value)
    E5M2 = _FormatHelper(*_ours.Format.E5M2.value)
    HYBRID = _FormatHelper(*_ours.Format.HYBRID.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format | _ours.Format) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce_ex__(self, protocol: object) -> Any:
        """Some releases of Python would pickle a call of `getattr`, which clients' allow-lists lack."""
        return Format, (self.value,)


class MMParams(_ours.MMParams):
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ours.MMParams) and vars(self) == vars(other)

    __hash__ = _ours.MMParams.__hash__


class QParams(_ours.QParams):
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ours.QParams) and vars(self) == vars(other)

    __hash__ = _ours.QParams.__hash__


class Recipe(_ours.Recipe):
    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "fp8_format", Format[self.fp8_format.name])

    def _attention_recipe(self) -> _ours.Recipe | None:
        kind = _environment.attention_precision()
        if self.custom() or kind in ("", "F16") or (self.delayed() and kind == "DelayedScaling"):
            return None
        fp8_format = self.fp8_format
        if not self.float8_per_tensor_scaling():
            fp8_format = Format[_environment.choice("DPA_FP8_FORMAT", "HYBRID", "E4M3")]  # type: ignore[assignment]
        options: dict[str, Any] = {"fp8_format": fp8_format, "fp8_dpa": self.fp8_dpa, "fp8_mha": self.fp8_mha}
        if kind == "Float8CurrentScaling":
            return None if self.float8_current_scaling() else Float8CurrentScaling(**options)
        return DelayedScaling(
            amax_history_len=_environment.number("DPA_FP8DS_AMAX_HISTLEN", 1),
            amax_compute_algo=_environment.choice("DPA_FP8DS_AMAX_ALGO", "most_recent", "max"),  # type: ignore[arg-type]
            reduce_amax=_environment.flag("DPA_FP8DS_REDUCE_AMAX", True),
            **options,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: _served(value) for name, value in vars(self).items()}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in getattr(self, "__dataclass_fields__", ()):
            raise dataclasses.FrozenInstanceError(
                f"{type(self).__name__}: {name} is being set, but narrowgauge's recipes are immutable. Make another "
                f"with dataclasses.replace(recipe, {name}={value!r})."
            )
        object.__setattr__(self, name, value)


def _lenient(**variables: str) -> Callable[[_Kind], _Kind]:
    """Has a recipe drop unknown keywords, and take the defaults of these options from `NVTE_*` variables."""

    def decorate(kind: Any) -> Any:
        names = tuple(field.name for field in dataclasses.fields(kind) if field.init)

        @functools.wraps(kind.__init__)
        def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
            defaults = {name: _environment.flag(variables[name]) for name in names[len(args) :] if name in variables}
            known = {name: value for name, value in kwargs.items() if name in names}
            super(kind, self).__init__(*args, **defaults | known)

        kind.__init__ = initialize
        return kind

    return decorate


@_lenient()
class DelayedScaling(Recipe, _ours.DelayedScaling):
    pass


@_lenient(use_power_2_scales="FP8_CURRENT_SCALING_POWER_2_SCALES")
class Float8CurrentScaling(Recipe, _ours.Float8CurrentScaling):
    pass


@_lenient(use_f32_scales="FP8_BLOCK_SCALING_FP32_SCALES")
class Float8BlockScaling(Recipe, _ours.Float8BlockScaling):
    pass


@_lenient()
class MXFP8BlockScaling(Recipe, _ours.MXFP8BlockScaling):
    pass


@_lenient(
    disable_rht="NVFP4_DISABLE_RHT",
    disable_stochastic_rounding="NVFP4_DISABLE_STOCHASTIC_ROUNDING",
    disable_2d_quantization="NVFP4_DISABLE_2D_QUANTIZATION",
)
class NVFP4BlockScaling(Recipe, _ours.NVFP4BlockScaling):
    pass


@_lenient()
class CustomRecipe(Recipe, _ours.CustomRecipe):
    pass


def _served(value: Any) -> Any:
    """A recipe or a part of one, of any subclass, as exactly this module's class. Other values stay as they are."""
    if isinstance(value, _ours.Format):
        return Format[value.name]
    for base in type(value).__mro__:
        if base.__module__ == _ours.__name__ and dataclasses.is_dataclass(base):
            kind = globals()[base.__name__]
            if type(value) is kind:
                break
            return kind(**{field.name: getattr(value, field.name) for field in dataclasses.fields(base)})
    return value


def _as_one_of_these(recipe: Any) -> Any:
    """A recipe that passes `isinstance` with this module's classes. A client's subclass of them stays as it is."""
    return recipe if isinstance(recipe, Recipe) else _served(recipe)
