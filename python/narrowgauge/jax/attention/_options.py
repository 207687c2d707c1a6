"""The choices that attention takes. Their values are the names that PyTorch's modules use."""

import enum
import re
from typing import Any, TypeVar

from narrowgauge import _arguments, _attention

Choice = TypeVar("Choice", bound=enum.Enum)


def chosen(op: str, name: str, value: Any, kind: type[Choice]) -> Choice:
    """Takes a member of `kind`, or its value."""
    if not isinstance(value, kind):
        _arguments.choose(op, name, value, [member.value for member in kind])
    return kind(value)


class AttnBiasType(enum.Enum):
    NO_BIAS = "no_bias"
    PRE_SCALE_BIAS = "pre_scale_bias"
    POST_SCALE_BIAS = "post_scale_bias"


class AttnMaskType(enum.Enum):
    NO_MASK = "no_mask"
    PADDING_MASK = "padding"
    CAUSAL_MASK = "causal"
    PADDING_CAUSAL_MASK = "padding_causal"
    CAUSAL_BOTTOM_RIGHT_MASK = "causal_bottom_right"
    PADDING_CAUSAL_BOTTOM_RIGHT_MASK = "padding_causal_bottom_right"

    @property
    def _parts(self) -> _attention.MaskType:
        """A window starts at the top left unless the name says otherwise, as JAX's own does and PyTorch's does not."""
        parts = _attention.mask_type("fused_attn", "attn_mask_type", self.value)
        return parts._replace(bottom_right=self.value.endswith("bottom_right"))

    def is_causal(self) -> bool:
        return self._parts.causal

    def is_padding(self) -> bool:
        return self._parts.padding

    def is_bottom_right(self) -> bool:
        return self._parts.bottom_right


class AttnSoftmaxType(enum.Enum):
    VANILLA_SOFTMAX = "vanilla"
    OFF_BY_ONE_SOFTMAX = "off_by_one"
    LEARNABLE_SOFTMAX = "learnable"

    @classmethod
    def from_str(cls, softmax_type: str) -> "AttnSoftmaxType":
        name = "off_by_one" if softmax_type == "off-by-one" else softmax_type
        return chosen("AttnSoftmaxType", "softmax_type", name, cls)


class QKVLayout(enum.Enum):
    """B is the batch, S the length, H the heads and D their size. T is [batch, length], with packed sequences."""

    BS3HD = "bs3hd"
    BSHD_BS2HD = "bshd_bs2hd"
    BSHD_BSHD_BSHD = "bshd_bshd_bshd"
    T3HD = "t3hd"
    THD_T2HD = "thd_t2hd"
    THD_THD_THD = "thd_thd_thd"

    def is_qkvpacked(self) -> bool:
        return "3" in self.value

    def is_kvpacked(self) -> bool:
        return "2" in self.value

    def is_separate(self) -> bool:
        return not (self.is_qkvpacked() or self.is_kvpacked())

    def is_thd(self) -> bool:
        return self.value.startswith("t")


class CPStrategy(enum.Enum):
    DEFAULT = 0
    ALL_GATHER = 1
    RING = 2


def spelled(value: Any) -> Any:
    """Case does not count in a choice, and a hyphen is an underscore."""
    return value.lower().replace("-", "_") if isinstance(value, str) else value


def mask_type_of(op: str, name: str, value: Any) -> AttnMaskType:
    """The words of a name may come in any of Transformer Engine's orders."""
    if isinstance(value, str):
        value = re.sub("^bottom_right_(.*)", r"\1_bottom_right", spelled(value))
        value = re.sub("^(causal.*)_padding", r"padding_\1", value)
    return chosen(op, name, value, AttnMaskType)
