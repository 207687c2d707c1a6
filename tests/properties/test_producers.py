"""The ops that write through a quantizer, each with each kind of output."""

import torch

from support import blocks, fp8, norm, references
from support.cases import for_all
from support.layouts import normal
from support.producers import check_blocks, check_fused, check_plain


def check_output(case, producer):
    writer = case.pick(["plain", "per tensor", "blocks"])
    if writer == "plain":
        check_plain(case.api, producer)
    elif writer == "per tensor":
        check_fused(case.api, producer, case.pick(fp8.FORMATS))
    else:
        check_blocks(case.api, producer, case.pick(blocks.KINDS.values()))


@for_all
def test_activation(case):
    name, rows, cols, dtype = case.pick(references.ACTIVATIONS), case.leading(), case.size(140), case.dtype()
    x = normal(*rows, cols * (1 + references.is_gated(name)), dtype=dtype, scale=4)
    check_output(case, references.activation(name, x, case.maybe(normal(*rows, cols, dtype=dtype))))


@for_all
def test_norm(case):
    rms, cols = case.flag(), case.size(300, 1)
    x, (gamma, beta) = normal(*case.leading(), cols, dtype=case.dtype()), normal(2, cols, dtype=case.dtype())
    problem = references.Norm(rms, x, gamma, None if rms else case.maybe(beta), zero_centered_gamma=case.flag())
    norm.check_forward(case.api, problem)
    norm.check_backward(case.api, problem, residual=case.flag())
    check_output(case, problem.forward())


@for_all
def test_rope(case):
    batch, length, size, kv_heads = case.size(3), case.size(70), case.size(66, 2), case.between(0, 2)
    heads = kv_heads * case.between(3, 4) if kv_heads else case.size(5)
    options = {"interleaved": case.flag(), "sequence_first": case.flag(), "kv_heads": kv_heads}
    options["grouped"] = kv_heads and case.flag()
    x = normal(*[batch, length][:: -1 if options["sequence_first"] else 1], heads, size, dtype=case.dtype())
    angles = normal(length + case.between(0, 2), 2 * case.size(size // 2), dtype=case.dtype(), scale=30)
    check_output(case, references.rope(x, angles, case.flag(), **options))


@for_all
def test_dropout(case):
    shape, backward = [*case.leading(), case.size(140)], case.flag()
    x = normal(*shape, dtype=case.dtype())
    terms = [None if backward else case.maybe(normal(*sizes, dtype=case.dtype())) for sizes in (shape[-1:], shape)]
    probability = case.pick([0.3, 0.0, 0.9])
    check_output(case, references.dropout(x, *terms, probability, seed=case.seed, backward=backward))


@for_all
def test_a_broadcast_input(case):
    """Such as the gradient of a sum."""
    shape = [*case.leading(), case.size(140)]
    grad_y = normal(*[case.pick([1, size]) for size in shape], dtype=torch.bfloat16).expand(shape)
    x = normal(*[case.pick([1, size]) for size in shape], dtype=torch.bfloat16).expand(shape)
    check_output(case, references.activation("gelu", x, grad_y))
