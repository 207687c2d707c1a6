"""The types of the flags' values."""

import argparse
import math
from collections.abc import Callable


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to 2^31 - 1, got {text!r}")
    return int(text)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 to 2^64 - 1, got {text!r}")
    return int(text)


def _number(text: str, is_allowed: Callable[[float], bool], expected: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or not is_allowed(value):
        raise argparse.ArgumentTypeError(f"expected a number {expected}, got {text!r}")
    return value


def positive_number(text: str) -> float:
    return _number(text, lambda value: value > 0, "above 0")


def non_negative_number(text: str) -> float:
    return _number(text, lambda value: value >= 0, "of 0 or more")


def fraction(text: str) -> float:
    return _number(text, lambda value: 0 < value <= 1, "above 0 and at most 1")
