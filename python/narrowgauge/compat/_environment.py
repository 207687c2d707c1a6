"""Transformer Engine's `NVTE_*` variables. Each is read when the object that it concerns is built, never in a call."""

import os


def number(name: str, default: int = 0) -> int:
    value = os.environ.get(f"NVTE_{name}", "").strip()
    if value and not value.isdecimal():
        raise ValueError(f"narrowgauge: NVTE_{name} is {value!r}. Set it to an integer of 0 or more, or unset it.")
    return int(value) if value else default


def flag(name: str, default: bool = False) -> bool:
    return bool(number(name, default))
