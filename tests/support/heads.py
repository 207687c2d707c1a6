"""RoPE at any positions, and the norms of query and key heads, in float64."""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F

from support import references
from support.bounds import U, assert_within, rounded
from support.c_api import QkNormOptions, QkNormTensors, RopeOptions
from support.layouts import blank, normal
from support.references import leaf

PADDING = -1
NORMS = ["l2", "rms", "layer"]  # In the order of NG_QK_NORM_*.
_POSITION_OPTIONS = ("start_positions", "cu_seqlens", "cu_lengths", "cp_size", "cp_rank")


def positions_of(
    shape, sequence_first=0, start_positions=None, cu_seqlens=None, cu_lengths=None, cp_size=1, cp_rank=0, **_
):
    """One for each token of a tensor of heads, in the order of its rows."""
    tokens = shape[:-2].numel()
    if cu_seqlens is None:
        length, batch = shape[:2] if sequence_first else (shape[1], shape[0])
        rooms = [length * cp_size] * batch
    else:
        rooms = cu_seqlens.diff().tolist()
    lengths = rooms if cu_lengths is None else cu_lengths.diff().tolist()
    starts = [0] * len(rooms) if start_positions is None else start_positions.tolist()
    sequences = [torch.empty(0, dtype=torch.int64)]
    for room, real, start in zip(rooms, lengths, starts, strict=True):
        whole = torch.where(torch.arange(room) < real, torch.arange(room) + start, PADDING)
        chunks = whole.tensor_split(2 * cp_size)
        sequences += [chunks[cp_rank], chunks[-1 - cp_rank]]
    listed = torch.cat(sequences)
    if cu_seqlens is None and sequence_first:
        return listed.reshape(batch, length).T.flatten()
    return F.pad(listed, (0, tokens - len(listed)), value=PADDING)


def _token_by_token(x, angles, options):
    """The same problem as one sequence, with a row of angles for each token."""
    positions = positions_of(x.shape, **options)

    def gather(table):
        return None if table is None else F.pad(table.flatten(1), (0, 0, 0, 1))[positions]

    rest = {name: value for name, value in options.items() if name not in (*_POSITION_OPTIONS, "sequence_first")}
    rest["key_angles"] = gather(options.get("key_angles"))
    return x.reshape(1, len(positions), *x.shape[-2:]), gather(angles), rest


def rope(x, angles, backward=False, **options):
    """As `references.rope`, with the options that choose positions."""
    flat, gathered, rest = _token_by_token(x, angles, options)
    case = references.rope(flat, gathered, backward, **rest)

    def run(ng, output):
        (ng.rope_backward if backward else ng.rope)(x, angles, RopeOptions(**options), output)

    return replace(case, run=run, exact=case.exact.reshape(x.shape), error=case.error.reshape(x.shape))


def _normalize(norm, x, epsilon):
    if norm == "l2":
        return x * (x.square().sum(-1, keepdim=True) + epsilon).rsqrt()
    return (F.rms_norm if norm == "rms" else F.layer_norm)(x, x.shape[-1:], eps=epsilon)


def _head_max(x):
    return x.detach().abs().amax(-1, keepdim=True)


@dataclass
class QkNorm:
    """Checks ng_qk_norm and its gradients. `rope` holds RoPE's options."""

    norm: str
    x: torch.Tensor
    angles: torch.Tensor | None = None
    before_rope: int = 0
    zero_centered: int = 0
    epsilon: float = 1e-3
    parameter_dtype: torch.dtype | None = None
    rope: dict = field(default_factory=dict)

    # Relative to a head's largest term: sines within 1e-6, met up to three times, and some FP32 roundings.
    ERROR = 3e-6 + 32 * U

    def __post_init__(self):
        kv_heads = self.rope.get("kv_heads", 0)
        self.counts = [self.x.shape[-2] - 2 * kv_heads, kv_heads, kv_heads]
        kinds = [kind for kind, count in zip(["query", "key"], self.counts, strict=False) if count]
        names = [f"{kind}_{name}" for kind in kinds for name in ["gamma", "beta"][: NORMS.index(self.norm)]]
        self.parameters = {name: normal(self.x.shape[-1], dtype=self.parameter_dtype or self.x.dtype) for name in names}

    def options(self):
        return QkNormOptions(
            norm=NORMS.index(self.norm),
            zero_centered_gamma=self.zero_centered,
            before_rope=self.before_rope,
            parameters=QkNormTensors(**self.parameters),
            rope=RopeOptions(**self.rope),
        )

    def _exact(self, x, parameters):
        """y, and for queries and for keys the norm's input, its standardized form and the factor."""
        x, angles, options = _token_by_token(x, self.angles, self.rope)
        if self.before_rope:
            heads = references.rotate_heads(x, None, **options | {"key_angles": None})
        else:
            heads = references.rotate_heads(x, angles, **options)
        parts, steps = list(heads.split(self.counts, dim=2)), []
        for index, kind in enumerate(["query", "key"]):
            factor = parameters.get(f"{kind}_gamma", torch.ones(1)) + self.zero_centered
            standard = _normalize(self.norm, parts[index], self.epsilon)
            steps.append((parts[index].detach(), standard.detach(), factor.detach()))
            parts[index] = standard * factor + parameters.get(f"{kind}_beta", 0)
        y = torch.cat(parts, dim=2)
        if self.before_rope:
            y = references.rotate_heads(y, angles, **options | {"grouped": 0})
        return y.reshape(self.x.shape), steps

    def forward(self, ng, layout="dense"):
        y = blank(self.x.shape, self.x.dtype, layout)
        ng.qk_norm(self.x, self.angles, self.epsilon, self.options(), y)
        return y

    def backward(self, ng, grad_y, layout="dense"):
        grad_x = blank(self.x.shape, self.x.dtype, layout)
        grads = {name: blank(value.shape) for name, value in self.parameters.items()}
        ng.qk_norm_backward(grad_y, self.x, self.angles, self.epsilon, self.options(), grad_x, QkNormTensors(**grads))
        return grad_x, grads

    def check(self, ng, layout="dense"):
        x, parameters = leaf(self.x), {name: leaf(value) for name, value in self.parameters.items()}
        grad_y = normal(*x.shape, dtype=self.x.dtype)
        y, steps = self._exact(x, parameters)
        grad_x, *grad_parameters = torch.autograd.grad(y, [x, *parameters.values()], grad_y.double())

        flat = grad_y.double().reshape(1, x.shape[:-2].numel(), *x.shape[-2:]).split(self.counts, dim=2)
        y_sizes, x_sizes, sum_sizes = [], [], {}
        for kind, grad, (given, standard, factor) in zip(["query", "key"], flat, steps, strict=False):
            centered = given - given.mean(-1, keepdim=True) * (self.norm == "layer")
            scale = (_head_max(standard) / _head_max(centered)).nan_to_num(self.epsilon**-0.5)
            size = _head_max(given) * scale
            y_sizes.append(size * factor.abs().max() + _head_max(parameters.get(f"{kind}_beta", torch.zeros(1))))
            x_sizes.append(scale * _head_max(grad) * factor.abs().max() * (1 + size))
            sum_sizes[kind] = (_head_max(grad) * (1 + size)).sum()
        copied = torch.zeros_like(flat[2][..., :1])

        y_size = torch.cat([*y_sizes, copied], dim=2).reshape(*x.shape[:-1], 1)
        assert_within(self.forward(ng, layout), y.detach(), rounded(y.detach(), self.ERROR * y_size, self.x.dtype), "y")
        actual_x, actual_parameters = self.backward(ng, grad_y, layout)
        order = {name: self.rope[name] for name in ("kv_heads", "grouped") if name in self.rope}
        x_size = references.rope(torch.cat([*x_sizes, copied], dim=2), None, True, **order).exact.reshape(y_size.shape)
        assert_within(actual_x, grad_x, rounded(grad_x, self.ERROR * x_size, self.x.dtype), "grad_x")
        for (name, actual), exact in zip(actual_parameters.items(), grad_parameters, strict=True):
            assert_within(actual, exact, self.ERROR * sum_sizes[name.partition("_")[0]], f"the gradient of {name}")
