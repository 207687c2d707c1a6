"""Seeded damage to bytes and to nested values. NARROWGAUGE_FUZZ=100 runs a hundred times the cases."""

import copy
import math
import os
import random

_ODD_BYTES = b'\x00\x01\x7f\x80\xff\n\r>;#09-."[{'
ODD_VALUES = (
    *(None, True, False, 0, -1, 1, 2, 3, 2**31 - 1, 2**31, 2**64, 10**400),
    *(0.0, -0.5, 1.5, 1e-320, 1e308, math.inf, math.nan),
    *("", "1", "..", "a\0b", "\udc80", "x" * 300, [], [[]], [0, 0], [None], {}, {"": {}}),
)


def fuzz(check, count):
    """Calls `check(draw)` with so many generators. It returns whether its input was taken, and both must come up."""
    outcomes = set()
    for seed in range(count * int(os.environ.get("NARROWGAUGE_FUZZ", "1"))):
        try:
            outcomes.add(check(random.Random(seed)))
        except BaseException as error:
            error.add_note(f"The seed was {seed}.")
            raise
    assert outcomes == {True, False}


def damaged(draw, content, end=None):
    """`content` with a few bits flipped or stretches changed, lost, repeated or cut off, all before `end`."""
    content = bytearray(content)
    for _ in range(draw.choice((1, 1, 1, 2, 4))):
        if not content:
            break
        at, length = draw.randrange(min(end or len(content), len(content))), draw.choice((1, 1, 2, 4, 8, 64))
        match draw.randrange(8):
            case 0 | 1:
                content[at] ^= 1 << draw.randrange(8)
            case 2:
                content[at] = draw.randrange(256)
            case 3:
                content[at : at + length] = bytes([draw.choice(_ODD_BYTES)]) * len(content[at : at + length])
            case 4:
                content[at:at] = draw.choices(_ODD_BYTES, k=length)
            case 5:
                del content[at : at + length]
            case 6:
                content[at:at] = content[at : at + length]
            case 7:
                del content[at:]
    return bytes(content)


def altered(draw, tree, odd_values=lambda _: ODD_VALUES):
    """A copy of nested dictionaries and lists that lacks one entry, or has one of `odd_values(entry)` for it."""
    tree = copy.copy(tree)
    key = draw.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if isinstance(tree[key], dict | list) and tree[key] and draw.random() < 0.85:
        tree[key] = altered(draw, tree[key], odd_values)
    elif draw.random() < 0.15:
        del tree[key]
    else:
        tree[key] = draw.choice(odd_values(tree[key]))
    return tree
