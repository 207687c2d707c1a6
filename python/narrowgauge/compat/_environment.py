"""Transformer Engine's `NVTE_*` variables. Each is read when its object is built, never in a layer's call."""

import os


def number(name: str, default: int = 0) -> int:
    value = os.environ.get(f"NVTE_{name}", "").strip()
    if value and not value.isdecimal():
        raise ValueError(f"narrowgauge: NVTE_{name} is {value!r}. Set it to an integer of 0 or more, or unset it.")
    return int(value) if value else default


def flag(name: str, default: bool = False) -> bool:
    return bool(number(name, default))


def choice(name: str, *values: str) -> str:
    """The first is the default."""
    value = os.environ.get(f"NVTE_{name}", "").strip() or values[0]
    if value not in values:
        choices = " or ".join(filter(None, values))
        raise ValueError(f"narrowgauge: NVTE_{name} is {value!r}. Set it to {choices}, or unset it.")
    return value


def attention_precision() -> str:
    """Empty if attention follows the recipe of the products."""
    return choice("DPA_FP8_RECIPE", "", "F16", "DelayedScaling", "Float8CurrentScaling")
