"""The producer ops in float64, with bounds on what computing them in FP32 may lose."""

import torch
import torch.nn.functional as F

from support import philox
from support.bounds import U
from support.c_api import ActivationOptions, DropoutOptions, NormOptions, RopeOptions
from support.producers import Producer

# In the order of NG_ACTIVATION_*. The odd ones, and the last, are gated.
ACTIVATIONS = ["gelu", "geglu", "qgelu", "qgeglu", "relu", "reglu", "srelu", "sreglu", "silu", "swiglu"]
ACTIVATIONS += ["clamped_swiglu"]

# The relative error of a row's sum: no chain of additions is longer than this at the widths that are tested.
ROW_SUM = 96 * U


def leaf(tensor):
    return tensor.detach().double().requires_grad_()


def is_gated(name):
    return name.endswith("glu")


def clamp(x, least, most):
    """Its gradient passes at the bounds, which that of torch.clamp does only in some releases."""
    return torch.where((x >= least) & (x <= most), x, x.clamp(least, most))


def _curve(name, a, limit, alpha):
    """f(a), and the argument z of the sigmoid in it, if there is one."""
    if name in ("gelu", "geglu"):
        return F.gelu(a, approximate="tanh"), 2 * a * (0.79788456 + 0.03567741 * a * a)
    if name in ("qgelu", "qgeglu"):
        return a * torch.sigmoid(1.702 * a), 1.702 * a
    if name in ("silu", "swiglu"):
        return F.silu(a), 1 * a
    if name == "clamped_swiglu":
        clamped = clamp(a, -torch.inf, limit)
        return clamped * torch.sigmoid(alpha * clamped), alpha * clamped
    return F.relu(a) ** (2 if name.startswith("s") else 1), None


def _curve_errors(a, z):
    """Of f and of its derivative, from those of sigmoid(z)."""
    if z is None:
        return 0, 0
    slope = (a * torch.autograd.grad(z.sum(), a, retain_graph=True)[0]).abs()
    s = torch.sigmoid(z)
    # The exponent takes 9 roundings, the exponential 2 ulps, and the sum and reciprocal 3 roundings. The last
    # term is for the reference's own cancellation, and for results that are flushed to zero.
    error = s * (1 - s) * (9 * z.abs() + 4) * U + 3 * U * s + 2.0**-50
    return a.abs() * error, (1 + slope) * error + 10 * U * s * (1 + slope * (1 - s))


def activation(name, x, grad_y=None, **options):
    """Forward, or backward if there is a gradient."""
    limit, alpha = options.get("limit", 7.0), options.get("alpha", 1.702)
    wide = leaf(x)
    a, b = wide.tensor_split(2, dim=-1) if is_gated(name) else (wide, torch.ones(()))
    gate = clamp(b, -limit, limit) + 1 if name == "clamped_swiglu" else b
    f, z = _curve(name, a, limit, alpha)
    f_error, slope_error = _curve_errors(a, z)
    exact, error = f * gate, f_error * gate.abs()
    if grad_y is not None:
        size = grad_y.double().abs()
        errors = [size * slope_error * gate.abs(), size * f_error]
        (exact,) = torch.autograd.grad(exact, wide, grad_y.double())
        error = torch.cat(errors[: 1 + is_gated(name)], dim=-1)

    def run(ng, output):
        rest = x, ACTIVATIONS.index(name), ActivationOptions(**options), output
        ng.activate(*rest) if grad_y is None else ng.activate_backward(grad_y, *rest)

    return Producer(run, x.dtype, exact.detach(), (error + 4 * U * exact.abs()).detach())


class Norm:
    def __init__(self, rms, x, gamma, beta=None, epsilon=1e-5, **options):
        self.rms, self.x, self.gamma, self.beta, self.epsilon = rms, x, gamma, beta, epsilon
        self.options = NormOptions(**options)
        self.factor = gamma.double() + options.get("zero_centered_gamma", 0)
        wide = x.double()
        self.mean = wide.mean(-1, keepdim=True) * (not rms)
        self.inverse_deviation = ((wide - self.mean).square().mean(-1, keepdim=True) + epsilon).rsqrt()
        self.normalized = (wide - self.mean) * self.inverse_deviation
        self.mean_error = ROW_SUM * wide.abs().mean(-1, keepdim=True) * (not rms)
        # Relative. An error in the mean adds its square to the variance, and rsqrt is within 2 ulps.
        self.deviation_error = ROW_SUM / 2 + 8 * U + (self.mean_error * self.inverse_deviation).square()

    def _apply(self, x, factor):
        return (F.rms_norm if self.rms else F.layer_norm)(x, factor.shape, factor, eps=self.epsilon)

    def forward(self, mean=None, inverse_deviation=None):
        exact = self._apply(self.x.double(), self.factor) + (0 if self.beta is None else self.beta.double())
        error = self.mean_error * self.inverse_deviation + self.normalized.abs() * (self.deviation_error + 4 * U)

        def run(ng, output):
            middle = self.epsilon, self.options, output
            if self.rms:
                ng.rms_norm(self.x, self.gamma, *middle, inverse_deviation)
            else:
                ng.layer_norm(self.x, self.gamma, self.beta, *middle, mean, inverse_deviation)

        return Producer(run, self.x.dtype, exact, error * self.factor.abs() + U * exact.abs())

    def run_backward(self, ng, grad_y, grad_residual, grad_x, grad_gamma, grad_beta):
        """From the exact statistics, rounded to FP32."""
        inputs = grad_y, grad_residual, self.x, self.gamma
        rest = self.inverse_deviation.float().flatten(), self.options, grad_x, grad_gamma
        if self.rms:
            ng.rms_norm_backward(*inputs, *rest)
        else:
            ng.layer_norm_backward(*inputs, self.mean.float().flatten(), *rest, grad_beta)

    def gradients(self, grad_y, grad_residual=None):
        """The exact value and the FP32 error of each of grad_x, grad_gamma and grad_beta."""
        x, factor, grad_y = leaf(self.x), leaf(self.factor), grad_y.double()
        grad_x, grad_gamma = torch.autograd.grad(self._apply(x, factor), [x, factor], grad_y)
        grad_x = grad_x + (0 if grad_residual is None else grad_residual.double())
        n, g = self.normalized.abs(), (grad_y * self.factor).abs()
        n_error = U * self.mean.abs() * self.inverse_deviation + 3 * U * n
        rows = x.numel() // x.shape[-1]

        def row_mean(terms):
            return terms.mean(-1, keepdim=True)

        def column_sum(terms):
            return terms.reshape(rows, x.shape[-1]).sum(0)

        x_error = (ROW_SUM + 8 * U) * (row_mean(g) + n * row_mean(g * n)) + 8 * U * g
        x_error += n_error * row_mean(g * n) + n * row_mean(g * n_error)
        return [
            (grad_x, x_error * self.inverse_deviation + U * grad_x.abs()),
            (grad_gamma, column_sum(grad_y.abs() * (n_error + (rows + 1) * U * n))),
            (column_sum(grad_y), rows * U * column_sum(grad_y.abs())),
        ]


def _rotate(x, angles, interleaved):
    """x is [batch, length, heads, head size]."""
    if angles is None:
        return x
    channels = angles.shape[-1]
    angles = angles[: x.shape[1]].double().reshape(x.shape[1], 1, channels)
    part = x[..., :channels]
    if interleaved:
        turned = torch.stack([-part[..., 1::2], part[..., 0::2]], dim=-1).flatten(-2)
    else:
        turned = torch.cat([-part[..., channels // 2 :], part[..., : channels // 2]], dim=-1)
    return torch.cat([part * angles.cos() + turned * angles.sin(), x[..., channels:]], dim=-1)


def rotate_heads(x, angles, interleaved=0, sequence_first=0, kv_heads=0, grouped=0, key_angles=None):
    x = x.transpose(0, 1) if sequence_first else x
    if grouped:
        groups = x.unflatten(2, (kv_heads, -1))
        query, key, value = groups[:, :, :, :-2].flatten(2, 3), groups[:, :, :, -2], groups[:, :, :, -1]
    else:
        query, key, value = x.split([x.shape[2] - 2 * kv_heads, kv_heads, kv_heads], dim=2)
    key = _rotate(key, angles if key_angles is None else key_angles, interleaved)
    y = torch.cat([_rotate(query, angles, interleaved), key, value], dim=2)
    return y.transpose(0, 1) if sequence_first else y


def rope(x, angles, backward=False, **options):
    """Backward, x is the gradient of y."""

    def apply(values, angles, **changes):
        wide = leaf(values)
        y = rotate_heads(wide, angles, **options | changes)
        return torch.autograd.grad(y, wide, values.double())[0] if backward else y.detach()

    # Sines and cosines are within 1e-6. An angle of zero finds each element, and a right angle its partner.
    magnitude = torch.zeros(x.shape, dtype=torch.float64)
    for angle in [] if angles is None else [0, torch.pi / 2]:
        magnitude += apply(x, torch.full(angles.shape, angle), key_angles=None).abs()

    def run(ng, output):
        (ng.rope_backward if backward else ng.rope)(x, angles, RopeOptions(**options), output)

    return Producer(run, x.dtype, apply(x, angles), (1e-6 + 3 * U) * magnitude, column_axes=2)


def dropout(x, bias=None, residual=None, probability=0.0, seed=1234, offset=56, backward=False, first_row=0):
    """Backward, x is the gradient of y."""
    probability = torch.tensor(probability).item()  # As FP32.
    rows = x.shape[:-1].numel()
    kept = philox.kept(rows, x.shape[-1], probability, seed, offset, first_row).reshape(x.shape)
    biased = x.double() + (0 if bias is None else bias.double())
    dropped = torch.where(kept, biased / (1 - probability), 0)
    exact = dropped + (0 if residual is None else residual.double())

    def run(ng, output):
        options = DropoutOptions(probability=probability, random_state=torch.tensor([seed, offset]))
        if backward:
            ng.bias_dropout_add_backward(x, options, output)
        else:
            ng.bias_dropout_add(x, bias, residual, options, output)

    return Producer(run, x.dtype, exact, 5 * U * dropped.abs() + U * exact.abs())
