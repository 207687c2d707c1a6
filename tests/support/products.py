"""Checks of products of small integers, whose sums are exact on every path."""

import torch

from support.bounds import assert_within
from support.c_api import GemmOptions, Operand

A_SCALE, B_SCALE = 0.25, 2.0


def integers(*shape, dtype):
    return torch.randint(-2, 3, shape).float().to(dtype)


def operands(a, b, scales=(A_SCALE, B_SCALE)):
    """The two structs, and the factor that they put on the product."""
    if a.itemsize > 1:
        return Operand(data=a), Operand(data=b), 1.0
    scale_invs = torch.tensor(scales)  # So the second is not aligned to a vector.
    factor = scale_invs.double().prod()
    return Operand(data=a, scale_inv=scale_invs[0]), Operand(data=b, scale_inv=scale_invs[1]), factor


def check_exact(ng, a, b, out, bias=None, addend=None, **options):
    left, right, factor = operands(a, b)
    exact = (factor * a.double() @ b.double().T).reshape(out.shape)
    for term in [bias, addend]:
        exact = exact if term is None else exact + term.double()
    assert torch.equal(exact.bfloat16().double(), exact), "the test's own sums fit every dtype"
    ng.gemm(left, right, GemmOptions(bias=bias, addend=addend, **options), out)
    assert_within(out, exact, 0)
