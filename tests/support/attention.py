"""Attention with every option, run through the C API and compared with attention_sequence.py's float64.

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
from support.attention_sequence import Sequence, exact_and_errors
from support.bounds import assert_same_bits, assert_within, rounded
from support.layouts import blank

FASTEST, CUDNN, TILED = range(3)
CAUSAL = (-1, 0)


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


def exact_and_bounds(problem, results, kept=None):
    """Each of `results` in float64, and how far from that rounding can take it. What must be zero has no leeway."""
    if problem.dropout and kept is None:
        kept = philox_kept(problem)
    exact, errors = ({name: torch.zeros(x.shape, dtype=torch.float64) for name, x in results.items()} for _ in "ab")
    if results.max_logit is not None:
        exact["max_logit"].fill_(-math.inf)
    for sequence in problem.sequences():
        for name, value, error in exact_and_errors(sequence, results.out.cpu(), kept):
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
