"""Each method's options, checked and sorted into its rule, which is planned, and its numbers, which are not."""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge._specs.optimizer import NewtonSchulz, Rule, StepNumbers

Options = Mapping[str, Any]
Method = tuple[Rule, StepNumbers]


def amount(op: str, name: str, value: Any, most: float = sys.float_info.max) -> float:
    return value if type(value) is float and 0 <= value <= most else _arguments.number(op, name, value, 0, most)


def _rate_and_decay(op: str, options: Options) -> tuple[float, float]:
    """A rate that is a tensor is read by the kernels."""
    lr = options["lr"]
    rate = 0.0 if isinstance(lr, torch.Tensor) else amount(op, "lr", lr)
    return rate, amount(op, "weight_decay", options["weight_decay"])


def _several(op: str, name: str, values: Any, count: int) -> Any:
    if not isinstance(values, tuple | list) or len(values) != count:
        raise ValueError(f"{op}: {name} is {_arguments.show(values)}. Pass {count} numbers.")
    return values


def adam(op: str, options: Options, decoupled: bool, eps: str = "eps") -> Method:
    beta1, beta2 = [amount(op, "betas", beta, 1) for beta in _several(op, "betas", options["betas"], 2)]
    if beta1 == 1 or beta2 == 1:
        raise ValueError(f"{op}: betas is {options['betas']!r}. Pass numbers below 1.")
    rule = Rule("adam", ("exp_avg", "exp_avg_sq"), decoupled, bool(options.get("bias_correction", True)))
    return rule, StepNumbers(*_rate_and_decay(op, options), beta1, beta2, amount(op, eps, options[eps]), beta1)


def sgd(op: str, options: Options, decoupled: bool) -> Method:
    momentum, dampening = amount(op, "momentum", options["momentum"]), amount(op, "dampening", options["dampening"])
    if options["nesterov"] and (momentum == 0 or dampening != 0):
        raise ValueError(
            f"{op}: nesterov is True, with momentum {momentum} and dampening {dampening}. "
            "Pass a positive momentum, and no dampening."
        )
    rule = Rule("sgd", ("momentum_buffer",) if momentum else (), decoupled, nesterov=bool(options["nesterov"]))
    return rule, StepNumbers(*_rate_and_decay(op, options), momentum, dampening=dampening)


def muon(op: str, options: Options) -> Method:
    _arguments.choose(op, "adjust_lr_fn", options["adjust_lr_fn"], (None, "original", "match_rms_adamw"))
    a, b, c = [
        _arguments.number(op, "ns_coefficients", value)
        for value in _several(op, "ns_coefficients", options["ns_coefficients"], 3)
    ]
    steps = _arguments.count(op, "ns_steps", options["ns_steps"])
    iteration = NewtonSchulz(a, b, c, steps, amount(op, "eps", options["eps"]), options["adjust_lr_fn"] or "original")
    rule = Rule("muon", ("momentum_buffer",), True, nesterov=bool(options["nesterov"]), iteration=iteration)
    momentum = amount(op, "momentum", options["momentum"], 1)
    return rule, StepNumbers(*_rate_and_decay(op, options), momentum, dampening=momentum)
