"""Attention with every option: in float64 with bounds on the rounding error, and through the C API.

    problem = Problem.random(Shape(queries=70), torch.bfloat16, window=(8, 0), alibi=True)
    assert_right(problem, run(problem, "cuda", TILED))

A problem's tensors are on the CPU, and `run` takes them to the device as they lie.
"""

import ctypes
import math
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import torch

from support import c_api, philox
from support.bounds import assert_same_bits, assert_within, rounded
from support.layouts import blank

FASTEST, CUDNN, TILED = range(3)
CAUSAL = (-1, 0)
# FP32's rounding, doubled because tensor cores truncate their sums.
EPS = 2.0**-23


class Shape(NamedTuple):
    batch: int = 2
    queries: int = 65
    keys: int = 65
    heads: int = 4
    groups: int = 2
    key_size: int = 64
    value_size: int = 64

    def __str__(self):
        return "x".join(map(str, self))


def int32(values):
    return torch.as_tensor(values).to(torch.int32)


def running_sum(lengths):
    return int32([0, *lengths]).cumsum(0, dtype=torch.int32)


@dataclass(frozen=True)
class Extents:
    lengths: torch.Tensor | None = None
    cumulative: torch.Tensor | None = None
    padding: torch.Tensor | None = None
    starts: torch.Tensor | None = None
    longest: int = 0

    @classmethod
    def packed(cls, lengths, gap=0):
        """Sequences with `gap` rows after each."""
        return cls(cumulative=running_sum(lengths), starts=running_sum([length + gap for length in lengths]))

    def spans(self, sequences, rows, most):
        """Each sequence's rows, from its first real one to its last. None is longer than `most`."""
        if self.padding is not None:
            real = [(row == 0).nonzero().flatten().tolist() for row in self.padding]
            return [range(some[0], some[-1] + 1) if some else range(0) for some in real]
        lengths = self.lengths if self.cumulative is None else self.cumulative.long().diff()
        lengths = [rows] * sequences if lengths is None else lengths.tolist()
        if self.starts is None:
            return [range(min(length, most)) for length in lengths]
        starts = self.starts.cummax(0).values.clamp(0, rows).tolist()
        return [range(starts[i], min(starts[i] + min(lengths[i], most), starts[i + 1])) for i in range(sequences)]


@dataclass(frozen=True)
class Problem:
    """The arguments of narrowgauge/attention.h. Without `grad_out` it is inference."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    grad_out: torch.Tensor | None = None
    window: tuple[int, int] = (-1, -1)
    bottom_right: bool = False
    query_extents: Extents = Extents()
    key_extents: Extents = Extents()
    page_table: torch.Tensor | None = None
    hidden: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    bias_before_scale: bool = False
    wants_grad_bias: bool = True
    alibi: bool = False
    alibi_slopes: torch.Tensor | None = None
    has_sink: bool = False
    sink_logits: torch.Tensor | None = None
    scale: float | None = None
    dropout: float = 0.0
    random_state: tuple[int, int] = (2**40 + 5, 2**50 + 7)
    deterministic: bool = False
    wants_max_logit: bool = False
    splits: int = 0

    @classmethod
    def random(cls, shape, dtype, **options):
        batch, queries, keys, heads, groups, key_size, value_size = shape
        tensors = {
            "query": torch.randn(batch, queries, heads, key_size).to(dtype),
            "key": torch.randn(batch, keys, groups, key_size).to(dtype),
            "value": torch.randn(batch, keys, groups, value_size).to(dtype),
            "grad_out": torch.randn(batch, queries, heads, value_size).to(dtype),
        }
        return cls(**tensors | options)

    def but(self, **changes):
        return replace(self, **changes)

    def paged(self, page_size):
        """The same inference, with the keys in shuffled pages. A page that no sequence has holds NaN."""
        batch, each = len(self.key), -(-self.key.shape[1] // page_size)
        table = torch.randperm(batch * each + 1)[1:].view(batch, each)

        def pages(tensor):
            whole = torch.nn.functional.pad(tensor, (0, 0, 0, 0, 0, each * page_size - tensor.shape[1]), value=math.nan)
            result = tensor.new_full((batch * each + 1, page_size, *tensor.shape[2:]), math.nan)
            result[table] = whole.unflatten(1, (each, page_size))
            return result

        extents = self.key_extents
        if extents.lengths is None and extents.cumulative is None:
            extents = Extents(lengths=int32([self.key.shape[1]] * batch))
        key, value = pages(self.key), pages(self.value)
        return self.but(key=key, value=value, page_table=int32(table), key_extents=extents, grad_out=None)

    def with_nan_in_padding(self):
        """NaN in every row, and every element of the bias, that no sequence has."""
        sequences = self.sequences()

        def spoiled(name):
            tensor = getattr(self, name)
            if tensor is None:
                return None
            uses = torch.zeros(tensor.shape, dtype=torch.float64)
            for sequence in sequences:
                sequence.add_to(uses, name, 1.0)
            return tensor.masked_fill(uses == 0, math.nan)

        return self.but(**{name: spoiled(name) for name in ("query", "key", "value", "grad_out", "bias")})

    @property
    def heads(self):
        return self.query.shape[2]

    @property
    def key_rows(self):
        return self.key.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])

    def sequences(self):
        starts = self.query_extents.starts
        count = len(self.query) if starts is None else len(starts) - 1

        def spans(extents, rows, axis):
            sizes = [x.shape[axis] for x in (self.hidden, self.bias) if x is not None and x.shape[axis] != 1]
            return extents.spans(count, rows, min([rows, *sizes]))

        both = spans(self.query_extents, self.query.shape[1], 2), spans(self.key_extents, self.key_rows, 3)
        return [Sequence(self, index, *pair) for index, pair in enumerate(zip(*both, strict=True))]


@dataclass
class Results:
    """What was not computed is None. The fields after max_logit are gradients."""

    out: torch.Tensor
    log_sum_exp: torch.Tensor | None = None
    max_logit: torch.Tensor | None = None
    query: torch.Tensor | None = None
    key: torch.Tensor | None = None
    value: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    sink_logits: torch.Tensor | None = None

    def items(self):
        return [(f.name, getattr(self, f.name)) for f in fields(self) if getattr(self, f.name) is not None]


def blank_results(problem, layout="dense"):
    batch, queries, heads, _ = problem.query.shape
    results = Results(blank([batch, queries, heads, problem.value.shape[3]], problem.query.dtype, layout))
    if problem.wants_max_logit:
        results.max_logit = blank([heads], problem.query.dtype, layout)
    if problem.grad_out is not None:
        results.log_sum_exp = blank([batch, heads, queries])
        for name in ["query", "key", "value", "sink_logits"] + ["bias"] * problem.wants_grad_bias:
            if (tensor := getattr(problem, name)) is not None:
                setattr(results, name, blank(tensor.shape, tensor.dtype, layout))
    return results


def c_options(problem, backend=FASTEST):
    assert problem.scale != 0, "to the C API, a scale of 0 means the default"
    flags = "deterministic bottom_right bias_before_scale alibi has_sink wants_max_logit"
    others = "dropout page_table hidden bias alibi_slopes sink_logits splits"
    return c_api.AttentionOptions(
        mask=2,
        window_left=problem.window[0],
        window_right=problem.window[1],
        scale=problem.scale or 0.0,
        random_state=torch.tensor(problem.random_state) if problem.dropout else None,
        query_extents=c_api.Extents(**vars(problem.query_extents)),
        key_extents=c_api.Extents(**vars(problem.key_extents)),
        backend=backend,
        **{name: int(getattr(problem, name)) for name in flags.split()},
        **{name: getattr(problem, name) for name in others.split()},
    )


def forward(problem, device, backend=FASTEST, layout="dense"):
    """Leaves the gradients blank. `layout` is that of the results."""
    results = blank_results(problem, layout)
    inputs = problem.query, problem.key, problem.value
    outputs = results.out, results.log_sum_exp, results.max_logit
    c_api.Api(device).attention(*inputs, c_options(problem, backend), *outputs)
    return results


def backward(problem, results, device, backend=FASTEST):
    """Fills in the gradients."""
    inputs = problem.query, problem.key, problem.value, results.out.detach(), results.log_sum_exp.detach()
    gradients = results.query, results.key, results.value, results.bias, results.sink_logits
    c_api.Api(device).attention_backward(problem.grad_out, *inputs, c_options(problem, backend), *gradients)
    return results


def run(problem, device, backend=FASTEST, layout="dense"):
    results = forward(problem, device, backend, layout)
    return results if problem.grad_out is None else backward(problem, results, device, backend)


def backend_of(problem, device, backward=False, backend=FASTEST):
    """The name of the back end, with the reason if it is not cuDNN."""
    text = ctypes.c_char_p()
    arguments = problem.query, problem.key, problem.value, c_options(problem, backend), int(backward), text
    c_api.invoke("attention_backend", *arguments, describe=c_api.Mirror(device).describe)
    return text.value.decode()


def alibi_slopes(heads):
    """The recursion of Press et al., 2022."""
    power = 2 ** math.floor(math.log2(heads))
    first = [2 ** (-8 * k / power) for k in range(1, power + 1)]
    return first if power == heads else first + alibi_slopes(2 * power)[::2][: heads - power]


class Sequence:
    """Where one sequence's [heads, queries or keys, ...] lie in the problem's tensors."""

    def __init__(self, problem, index, queries, keys):
        self.problem, self.index = problem, index
        self.queries, self.keys = (torch.tensor(span, dtype=torch.int64) for span in (queries, keys))
        self.heads = torch.arange(problem.heads)[:, None]
        self.batch = index if problem.query_extents.starts is None else 0
        self.real_queries, self.real_keys = (
            torch.ones(len(rows), dtype=torch.bool) if extents.padding is None else extents.padding[index, rows] == 0
            for extents, rows in ((problem.query_extents, self.queries), (problem.key_extents, self.keys))
        )

    def _where(self, name, shape):
        """An index for the tensor `name`, and which of the elements that it picks are real."""
        problem = self.problem
        if name in ("query", "out", "grad_out"):
            return (torch.tensor(self.batch), self.queries, self.heads), self.real_queries[:, None]
        if name == "log_sum_exp":
            return (torch.tensor(self.batch), self.heads, self.queries), self.real_queries
        if name == "sink_logits":
            return (self.heads[:, None],), torch.tensor(True)
        if name in ("key", "value"):
            batch, rows = torch.tensor(self.index if problem.key_extents.starts is None else 0), self.keys
            if problem.page_table is not None:
                batch, rows = problem.page_table[self.index, rows // shape[1]].clamp(0, shape[0] - 1), rows % shape[1]
            return (batch, rows, self.heads // (problem.heads // shape[2])), self.real_keys[:, None]
        queries = self.queries if problem.query_extents.starts is None else torch.arange(len(self.queries))
        keys = self.keys if problem.key_extents.starts is None else torch.arange(len(self.keys))
        axes = torch.tensor(self.index), self.heads[:, None], queries[:, None], keys
        index = tuple(axis * (size != 1) for axis, size in zip(axes, shape, strict=True))
        return index, self.real_queries[:, None] & self.real_keys

    def take(self, name, tensor=None):
        """In float64, with zeros in the holes."""
        tensor = getattr(self.problem, name) if tensor is None else tensor
        index, real = self._where(name, tensor.shape)
        return tensor[index].double().where(real, 0.0)

    def add_to(self, tensor, name, values):
        """The transpose of take()."""
        index, real = self._where(name, tensor.shape)
        tensor.index_put_(index, torch.zeros_like(tensor[index]) + torch.where(real, values, 0.0), accumulate=True)

    def offsets(self):
        """How far each key is after each query's diagonal one."""
        diagonal = len(self.keys) - len(self.queries) if self.problem.bottom_right else 0
        return torch.arange(len(self.keys)) - torch.arange(len(self.queries))[:, None] - diagonal

    def visible(self):
        problem, offsets = self.problem, self.offsets()
        left, right = (math.inf if bound < 0 else bound for bound in problem.window)
        visible = (offsets >= -left) & (offsets <= right) & self.real_queries[:, None] & self.real_keys
        if problem.hidden is not None:
            visible = visible & (self.take("hidden") == 0)
        if problem.bias is not None:
            visible = visible & (self.take("bias") != -math.inf)
        return visible.expand(problem.heads, -1, -1)

    def alibi(self):
        problem = self.problem
        if not problem.alibi:
            return torch.zeros((), dtype=torch.float64)
        slopes = problem.alibi_slopes
        slopes = torch.tensor(alibi_slopes(problem.heads), dtype=torch.float64) if slopes is None else slopes.double()
        return -(slopes[self.index] if slopes.dim() == 2 else slopes)[:, None, None] * self.offsets().abs()


def philox_kept(problem):
    """What the library's own dropout keeps, as [batch, heads, query rows, key positions]."""
    batch, queries, heads, _ = problem.query.shape
    kept = philox.kept(batch * heads * queries, problem.key_rows, problem.dropout, *problem.random_state)
    return kept.view(batch, heads, queries, problem.key_rows)


def recovered_kept(problem, device, backend=FASTEST):
    """The same for any back end, wherever a query sees a key: with equal scores, one-hot values show the mask."""
    names = "query", "bias", "sink_logits", "alibi_slopes"
    zeros = {name: torch.zeros_like(x) for name in names if (x := getattr(problem, name)) is not None}
    if problem.alibi:
        zeros.setdefault("alibi_slopes", torch.zeros(problem.heads))
    sequences, size = problem.sequences(), problem.value.shape[3]
    parts = []
    for first in range(0, max(len(sequence.keys) for sequence in sequences) or 1, size):
        value = torch.zeros(problem.value.shape, dtype=torch.float64)
        for sequence in sequences:
            one_hot = torch.arange(len(sequence.keys))[:, None] == torch.arange(first, first + size)
            sequence.add_to(value, "value", one_hot.double())
        parts.append(forward(problem.but(value=value.to(problem.value.dtype), **zeros), device, backend).out != 0)
    return torch.cat(parts, -1).transpose(1, 2)


def _row_max(x):
    return torch.nn.functional.pad(x, (0, 1)).amax(-1, keepdim=True)


def _one_sequence(sequence, given_out, kept):
    """Yields each result's name, value and error before it is rounded, in the form that take() gives.

    A back end may round the probabilities, the scores' gradients and each query head's share of a key's gradient to
    the inputs' type, and backward is given the rounded output.
    """
    problem = sequence.problem
    info = torch.finfo(problem.query.dtype)
    unit = info.eps / 2
    # Underflow: in FP16, or of exponentials, which are flushed to zero near 2^-126.
    tiny = max(info.smallest_normal * info.eps, 2.0**-110)
    q, k, v = (sequence.take(name).requires_grad_() for name in ("query", "key", "value"))
    (heads, queries, key_size), (_, keys, value_size) = q.shape, v.shape
    scale = max(key_size, 1) ** -0.5 if problem.scale is None else problem.scale
    bias_scale = scale if problem.bias_before_scale else 1.0
    visible = sequence.visible()
    keep = 1.0
    if problem.dropout:
        keep = kept[sequence.batch][:, sequence.queries, :keys].double() / (1 - problem.dropout or 1)

    bias = torch.zeros_like(visible, dtype=torch.float64) if problem.bias is None else sequence.take("bias")
    bias = bias.where(visible, 0.0).requires_grad_()
    sink = torch.full((heads, 1, 1), 0.0 if problem.has_sink else -math.inf, dtype=torch.float64)
    sink = (sink if problem.sink_logits is None else sequence.take("sink_logits")).requires_grad_()
    scores = (scale * q @ k.mT + bias_scale * bias + sequence.alibi()).where(visible, -math.inf)
    logits = torch.cat([scores, sink.expand(-1, queries, -1)], -1)
    sees = visible.any(-1, keepdim=True)
    weights = logits.where(sees, 0.0).softmax(-1) * sees
    out = (weights[..., :-1] * keep) @ v
    if problem.grad_out is not None:
        grad = sequence.take("grad_out")
        *gradients, grad_scores = torch.autograd.grad(out, (q, k, v, bias, sink, scores), grad)

    q, k, v, bias, sink, scores, logits, weights, out = (
        x.detach() for x in (q.abs(), k.abs(), v.abs(), bias, sink, scores, logits, weights, out)
    )
    p = weights[..., :-1]
    terms = (2 * key_size + 8) * abs(scale) * (q @ k.mT) + 8 * ((bias_scale * bias).abs() + sequence.alibi().abs())
    score_error = EPS * _row_max(terms * visible)
    # Relative: a score's error moves its probability, and that of the largest moves the row's sum.
    softmax_error = score_error + EPS * (8 * sink.abs().nan_to_num(posinf=0) + keys + 16)
    p_error = (unit + softmax_error) * p * keep + tiny * visible
    yield "out", out, p_error @ v
    unspecified = ~sees[..., 0]
    yield "log_sum_exp", logits.logsumexp(-1).masked_fill(unspecified, 0), (softmax_error * sees)[..., 0]
    largest = torch.nn.functional.pad(scores.flatten(1), (0, 1), value=-math.inf).amax(1)
    yield "max_logit", largest, _row_max(score_error[..., 0])[:, 0]
    if problem.grad_out is None:
        return

    ds = grad_scores.abs()
    delta = (grad * out).sum(-1, keepdim=True).abs()
    delta_error = (grad * (sequence.take("out", given_out) - out)).sum(-1, keepdim=True).abs()
    delta_error += EPS * (value_size + 4) * (grad * out).abs().sum(-1, keepdim=True)
    dot_error = EPS * (value_size + 4) * keep * (grad.abs() @ v.mT)
    ds_error = p * (delta_error + dot_error) * (1 + 4 * unit + softmax_error) + (2 * unit + softmax_error) * ds
    scaled_error = abs(scale) * ds_error + tiny * max(abs(scale), 1) * visible
    scaled = abs(scale) * ds
    shares = 2 * unit + EPS * queries * heads
    seen = visible.any(1)[..., None]
    yield "query", gradients[0], (scaled_error + EPS * keys * scaled) @ k
    yield "key", gradients[1], (scaled_error + shares * scaled).mT @ q + tiny * seen
    yield "value", gradients[2], (p_error + shares * p * keep).mT @ grad.abs() + tiny * seen
    if problem.bias is not None:
        summands = problem.query.shape[:3].numel() * problem.key_rows / max(problem.bias.numel(), 1)
        yield "bias", gradients[3], abs(bias_scale) * (ds_error + EPS * summands * ds) + tiny * visible
    sink_error = weights[..., -1:] * (delta_error + softmax_error * delta) * (1 + softmax_error) + tiny * sees
    yield "sink_logits", gradients[4], sink_error.sum(1, keepdim=True)


def exact_and_bounds(problem, results, kept=None):
    """Each of `results` in float64, and how far from that rounding can take it. What must be zero has no leeway."""
    if problem.dropout and kept is None:
        kept = philox_kept(problem)
    exact, errors = ({name: torch.zeros(x.shape, dtype=torch.float64) for name, x in results.items()} for _ in "ab")
    if results.max_logit is not None:
        exact["max_logit"].fill_(-math.inf)
    for sequence in problem.sequences():
        for name, value, error in _one_sequence(sequence, results.out.cpu(), kept):
            if name == "max_logit" and name in exact:
                exact[name], errors[name] = exact[name].maximum(value), errors[name].maximum(error)
            elif name in exact:
                sequence.add_to(exact[name], name, value)
                sequence.add_to(errors[name], name, error)
    bounds = {name: rounded(exact[name], errors[name], x.dtype) * (errors[name] > 0) for name, x in results.items()}
    return Results(**exact), Results(**bounds)


def has_log_sum_exp(problem):
    """Where log_sum_exp is specified: for real queries that see a key."""
    batch, queries, heads, _ = problem.query.shape
    sees = torch.zeros(batch, heads, queries, dtype=torch.float64)
    for sequence in problem.sequences():
        sequence.add_to(sees, "log_sum_exp", sequence.visible().any(-1).double())
    return sees > 0


def assert_right(problem, results, kept=None):
    """`kept` is for a back end that draws its own dropout mask."""
    exact, bounds = exact_and_bounds(problem, results, kept)
    for name, actual in results.items():
        wanted, actual = getattr(exact, name), actual.cpu()
        if name == "log_sum_exp":
            actual = actual.where(has_log_sum_exp(problem), 0.0)
        if name == "max_logit":
            actual, wanted = actual.double().nan_to_num(math.nan), wanted.nan_to_num()
        assert_within(actual, wanted, getattr(bounds, name), name)


def assert_equal(first, second):
    """Bit for bit, except for log_sum_exp, part of which is unspecified."""
    for (name, a), (_, b) in zip(first.items(), second.items(), strict=True):
        if name != "log_sum_exp":
            assert_same_bits(a, b, name)
