"""Outputs for the grouped quantizers, and what each group should become."""

import torch

from support.bounds import U, assert_same_bits, assert_within
from support.c_api import CURRENT, Output, Quantizer
from support.grouped import GroupedCodes


def output_for(kind, split, cols, layout="pitched", **members):
    rowwise, columnwise = GroupedCodes(kind, split, cols, False, layout), GroupedCodes(kind, split, cols, True)
    members |= {"rowwise": rowwise.data, "columnwise": columnwise.data}
    if not rowwise.has_blocks:
        columnwise.scale_inv = rowwise.scale_inv
        return (
            Output(**{"quantizer": Quantizer(scaling=CURRENT)} | members, scale_inv=rowwise.scale_inv),
            rowwise,
            columnwise,
        )
    if not kind.hadamard:
        columnwise.amax = rowwise.amax
    quantizer = Quantizer(
        scaling=kind.scaling,
        square_blocks=int(kind.square),
        power_of_two=int(kind.power_of_two),
        amax=rowwise.amax,
        hadamard_amax=columnwise.amax if kind.hadamard else None,
        random_state=kind.noise and torch.tensor(kind.noise),
    )
    scales = {"rowwise_scale_inv": rowwise.scale_inv, "columnwise_scale_inv": columnwise.scale_inv}
    return Output(quantizer=quantizer, **members, **scales), rowwise, columnwise


def assert_quantizes(x, *orientations):
    for codes in orientations:
        for index, part in enumerate(codes.split.parts(x)):
            actual, expected = codes.group(index), codes.expected(part)
            for name in ("amax", "scale_inv", "data"):
                if getattr(expected, name) is not None:
                    what = f"group {index}'s {'columnwise' if codes.columnwise else 'rowwise'} {name}"
                    assert_same_bits(getattr(actual, name), getattr(expected, name), what)


def assert_sums(x, split, sums):
    parts = split.parts(x.double())
    bound = torch.stack([len(part) * U * part.abs().sum(0) for part in parts])
    assert_within(sums, torch.stack([part.sum(0) for part in parts]), bound)
