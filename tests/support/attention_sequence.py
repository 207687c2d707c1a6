"""Attention over one sequence of a `support.attention.Problem`, in float64, with bounds on the rounding error."""

import math

import torch

# FP32's rounding, doubled because tensor cores truncate their sums.
EPS = 2.0**-23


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


def _row_max(x):
    return torch.nn.functional.pad(x, (0, 1)).amax(-1, keepdim=True)


def exact_and_errors(sequence, given_out, kept):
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
