"""FP8 attention through the C API, and what float64 gives for the same codes.

It takes the problems of `support.attention`, whose tensors are the values before they are quantized.
"""

import ctypes
import math
from dataclasses import dataclass

import torch

from support import attention, c_api
from support.attention import FASTEST, Results
from support.bounds import assert_within
from support.fp8 import E4M3, E5M2, amax_of, current_scale, encode
from support.layouts import blank

DELAYED, CURRENT = 1, 2
NATIVE = "FP8 tensor cores"
INPUTS = "query", "key", "value", "grad_out"

# FP8 tensor cores truncate each term of a sum at about 2^-13 of the largest. These are the errors, relative to the
# sum of the terms' magnitudes, that this leaves in a head's dot product and in a sum over some hundreds of rows.
DOT, SUM = 2.0**-11, 2.0**-6


def has_fp8_kernels(device):
    """Whether the device is a Hopper GPU that no limit holds back."""
    problem = attention.Problem.random(attention.Shape(), torch.bfloat16)
    return backend_of(problem, device) == NATIVE


def scale_of(values, format):
    """Current scaling's, rounded down to a power of two."""
    return float(current_scale(amax_of(values.detach().cpu()), format, power_of_two=True))


def rounded(values, format=E4M3, scale=None):
    """What the codes of `values` stand for."""
    scale = scale or scale_of(values, format)
    return (encode(values.detach().cpu(), scale, format).double() / scale).to(values.dtype)


def with_rounded_inputs(problem, grad_format=E5M2):
    """Under current scaling, in which padding has no part."""
    real = problem.with_nan_in_padding()
    formats = dict(zip(INPUTS, (E4M3, E4M3, E4M3, grad_format), strict=True))
    given = [name for name in INPUTS if getattr(problem, name) is not None]
    return problem.but(**{name: rounded(getattr(real, name).nan_to_num(0), formats[name]) for name in given})


@dataclass
class Codes:
    codes: torch.Tensor
    scale_inv: torch.Tensor

    @classmethod
    def blank(cls, shape, format=E4M3, layout="dense"):
        return cls(blank(shape, format, layout), blank([1]))

    def written_from(self, values, **quantizer):
        quantizer = c_api.Quantizer(**{"scaling": CURRENT} | quantizer)
        return c_api.Fp8Heads(values=values, quantizer=quantizer, codes=self.codes, scale_inv=self.scale_inv)

    def read(self):
        return c_api.Fp8Heads(codes=self.codes.detach(), scale_inv=self.scale_inv.detach())

    def values(self):
        return self.codes.double() * self.scale_inv.double()


def blank_codes(problem, grad_format=E5M2, layout="dense"):
    return {
        name: Codes.blank(tensor.shape, grad_format if name == "grad_out" else E4M3, layout)
        for name in INPUTS
        if (tensor := getattr(problem, name)) is not None
    }


def backward(problem, codes, out, results, device, backend=FASTEST, **quantizer):
    """Quantizes grad_out, and fills in the gradients."""
    c_api.Api(device).fp8_attention_backward(
        codes["grad_out"].written_from(problem.grad_out, **quantizer),
        *(codes[name].read() for name in INPUTS[:3]),
        out,
        results.log_sum_exp.detach(),
        attention.c_options(problem, backend),
        *(results.query, results.key, results.value, results.bias, results.sink_logits),
    )


def run(problem, device, backend=FASTEST, layout="dense", codes=None):
    """Under current scaling. Forward quantizes its inputs, and backward is given only their codes."""
    codes = codes or blank_codes(problem, layout=layout)
    results = attention.blank_results(problem, layout)
    inputs = [codes[name].written_from(getattr(problem, name)) for name in INPUTS[:3]]
    outputs = c_api.Fp8Heads(values=results.out), results.log_sum_exp, results.max_logit
    c_api.Api(device).fp8_attention(*inputs, attention.c_options(problem, backend), *outputs)
    if problem.grad_out is not None:
        backward(problem, codes, c_api.Fp8Heads(values=results.out.detach()), results, device, backend)
    return results


def backend_of(problem, device, backward=False, backend=FASTEST):
    text, codes = ctypes.c_char_p(), blank_codes(problem)
    inputs = [codes[name].written_from(getattr(problem, name)) for name in INPUTS[:3]]
    arguments = *inputs, attention.c_options(problem, backend), int(backward), text
    c_api.invoke("fp8_attention_backend", *arguments, describe=c_api.Mirror(device).describe)
    return text.value.decode()


def _tensor_core_errors(sequence, exact, given_out):
    """Yields what FP8 tensor cores add to each result's error, in the form that take() gives.

    A weight is rounded to 4 significant bits, down to half of 2^-9 / 2^8. A score's gradient is rounded to 3, down to
    half of 2^-16 / (2^8 * 32 / the product of the longest value and the longest grad_out).
    """
    problem, visible = sequence.problem, sequence.visible()
    if visible.numel() == 0:
        return
    q, k, v = (sequence.take(name) for name in INPUTS[:3])
    scale = problem.scale or q.shape[-1] ** -0.5
    scores = (scale * q @ k.mT).where(visible, -math.inf)
    p = scores.softmax(-1).nan_to_num(0)  # A sink would only make these smaller.
    score_error = DOT * scale * (q.abs() @ k.abs().mT * visible).amax(-1, keepdim=True)
    p_error = (2**-4 + SUM + 2 * score_error) * p + 2**-18 * visible
    yield "out", p_error @ v.abs()
    yield "log_sum_exp", score_error[..., 0]
    yield "max_logit", score_error.amax((1, 2))
    if problem.grad_out is None:
        return
    grad, out = sequence.take("grad_out"), sequence.take("out", exact.out)
    delta_error = (grad * (sequence.take("out", given_out) - out)).sum(-1, keepdim=True).abs()
    ds = p * ((grad @ v.mT - (grad * out).sum(-1, keepdim=True)).abs() + delta_error)
    ds_error = (2**-3 + SUM + 3 * score_error) * ds + p * DOT * (grad.abs() @ v.abs().mT)
    ds_error = scale * (ds_error + 2**-30 * grad.norm(dim=-1).max() * v.norm(dim=-1).max() * visible)
    yield "query", ds_error @ k.abs()
    yield "key", ds_error.mT @ q.abs()
    yield "value", p_error.mT @ grad.abs()


def exact_and_bounds(problem, results, native, kept=None):
    """`problem` holds rounded inputs. On widened codes, the bounds are those of ordinary attention."""
    exact, bounds = attention.exact_and_bounds(problem, results, kept)
    for sequence in problem.sequences() if native else ():
        for name, error in _tensor_core_errors(sequence, exact, results.out.cpu()):
            if name == "max_logit" and bounds.max_logit is not None:
                bounds.max_logit += error
            elif getattr(bounds, name) is not None:
                sequence.add_to(getattr(bounds, name), name, error)
    if native and bounds.sink_logits is not None:  # It is made from the log-sum-exp.
        bounds.sink_logits += SUM * exact.sink_logits.abs().max()
    return exact, bounds


def assert_right(problem, results, native, kept=None):
    exact, bounds = exact_and_bounds(problem, results, native, kept)
    for name, actual in results.items():
        actual = actual.cpu().where(attention.has_log_sum_exp(problem), 0.0) if name == "log_sum_exp" else actual
        assert_within(actual, getattr(exact, name), getattr(bounds, name), name)
    return exact


def relative_errors(results: Results, exact: Results):
    """In L2."""
    names = [name for name in ("out", *INPUTS[:3]) if getattr(results, name) is not None]
    pairs = {name: (getattr(results, name).cpu().double(), getattr(exact, name)) for name in names}
    return {name: ((actual - wanted).norm() / wanted.norm()).item() for name, (actual, wanted) in pairs.items()}
