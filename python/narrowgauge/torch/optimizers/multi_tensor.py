"""Operations on lists of tensors, with Transformer Engine's arguments.

`chunk_size` is a tuning hint there, and changes nothing here. `noop_flag` is one int32 on the tensors' device, or
None. Scaling and norms set it to 1 when they meet a value that is not finite; the optimizers' steps do nothing
unless it is zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge._specs import optimizer as specs
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._plans import Description, Plan, Slots, plain
from narrowgauge.torch.optimizers import _numbers, _rules, _states

Lists = Sequence[Sequence[torch.Tensor]]
Flag = torch.Tensor | None

_CHUNK_SIZE = 65536


def multi_tensor_applier(op: Callable[..., Any], noop_flag_buffer: Flag, tensor_lists: Lists, *args: Any) -> Any:
    return op(_CHUNK_SIZE, noop_flag_buffer, tensor_lists, *args)


class _ListCall(Description):
    """Its first slots are the lists' tensors. Those from list `first_written` on are changed."""

    def __init__(self, op: str, chunk_size: int, lists: Lists, counts: Sequence[int], first_written: int) -> None:
        _arguments.count(op, "chunk_size", chunk_size, least=1)
        lengths = [len(tensors) for tensors in lists]
        if len(lists) not in counts or len(set(lengths)) != 1:
            raise ValueError(
                f"{op}: tensor_lists has lists of {lengths} tensors. "
                f"Pass {' or '.join(map(str, counts))} lists of one length."
            )
        self.length = length = lengths[0]
        super().__init__(op, [f"tensor_lists[{i}][{j}]" for i in range(len(lists)) for j in range(length)])
        given = [_states.local(tensor) for tensors in lists for tensor in tensors]
        self.tensors = [plain(op, name, tensor) for name, tensor in zip(self._names, given, strict=True)]
        self._written = given[first_written * length :]
        for slot in range(first_written * length, len(given)):
            if self.tensors[slot] is not given[slot]:
                raise ValueError(
                    f"{op}: {self._names[slot]} is quantized or lazy, and is written. Pass a plain tensor."
                )

    def slots(self, number: int) -> range:
        return range(number * self.length, (number + 1) * self.length)

    def __call__(self, spec: tuple[Any, ...]) -> tuple[Plan, Slots]:
        self.spec = spec
        ran = self.run(self.gather(self.tensors))
        torch.autograd.graph.increment_version(self._written)
        return ran


@not_compiled
def multi_tensor_scale(chunk_size: int, noop_flag: Flag, tensor_lists: Lists, scale: float | torch.Tensor) -> None:
    """For [inputs, outputs]: each output becomes its input, which it may be, times `scale`."""
    call = _ListCall("multi_tensor_scale", chunk_size, tensor_lists, (2,), 1)
    if not call.length:
        return
    if not isinstance(scale, torch.Tensor):
        number = _arguments.number(call.op, "scale", scale)
        scale = torch.full((), number, dtype=torch.float32, device=call.tensors[0].device)
    inputs, outputs = (tuple(map(specs.Scaled, call.slots(number))) for number in range(2))
    call(specs.ScaleTensorsPass(inputs, outputs, call.add("scale", scale), call.add_optional("noop_flag", noop_flag)))


multi_tensor_scale_tensor = multi_tensor_scale


def _norms(op: str, chunk_size: int, flag: Flag, lists: Lists, factor: Flag, per_tensor: bool | None) -> Any:
    call = _ListCall(op, chunk_size, lists, (1,), 1)
    if not call.length:
        device = "cpu" if flag is None else flag.device
        return tuple(torch.zeros(size, dtype=torch.float32, device=device) for size in (1, 0))
    controls = call.add_optional("inv_scale", factor), call.add_optional("noop_flag", flag)
    plan, slots = call(specs.NormTensorsPass(tuple(call.slots(0)), bool(per_tensor), *controls))
    return plan.results(slots)


@not_compiled
def multi_tensor_l2norm(chunk_size: int, noop_flag: Flag, tensor_lists: Lists, per_tensor: bool | None = None) -> Any:
    """For [tensors]: the FP32 norm of them all, of shape [1], and the norm of each, or else an empty tensor."""
    return _norms("multi_tensor_l2norm", chunk_size, noop_flag, tensor_lists, None, per_tensor)


@not_compiled
def multi_tensor_unscale_l2norm(
    chunk_size: int, noop_flag: Flag, tensor_lists: Lists, inv_scale: torch.Tensor, per_tensor: bool | None = None
) -> Any:
    """The same for the tensors times `inv_scale`. They are not changed."""
    return _norms("multi_tensor_unscale_l2norm", chunk_size, noop_flag, tensor_lists, inv_scale, per_tensor)


def _step(call: _ListCall, group: specs.Group, numbers: specs.StepNumbers, flag: Flag, inv_scale: Flag = None) -> None:
    if call.length:
        on_device = _numbers.for_one_call(call.op, numbers, call.tensors[0].device)
        controls = call.add_optional("noop_flag", flag), call.add_optional("inv_scale", inv_scale)
        call(specs.OptimizerStepPass(call.add("the numbers", on_device), (group,), *controls))


def _adam(op: str, counts: Sequence[int], given: dict[str, Any], remainders: bool = False) -> None:
    call = _ListCall(op, given["chunk_size"], given["tensor_lists"], counts, 1)
    _arguments.choose(op, "mode", given["mode"], (0, 1))
    rule, numbers = _rules.adam(op, given | {"betas": (given["beta1"], given["beta2"])}, given["mode"] == 1, "epsilon")
    lr, step = (
        call.add(name, given[name]) if isinstance(given[name], torch.Tensor) else None for name in ("lr", "step")
    )
    if step is None:
        numbers = numbers._replace(step=_arguments.count(op, "step", given["step"], least=1))
    listed = []
    for index, (g, p, m, v, *master) in enumerate(
        zip(*map(call.slots, range(len(given["tensor_lists"]))), strict=True)
    ):
        weights = specs.Weights(f"parameter {index}", g, p, specs.Scaled(m), specs.Scaled(v))
        if remainders:
            _arguments.choose(op, "a remainder's dtype", call.tensors[master[0]].dtype, (_states.REMAINDER,))
            call.tensors[master[0]] = _states.as_bits(call.tensors[master[0]])
            weights = weights._replace(remainder=master[0])
        elif master:
            weights = weights._replace(master=specs.Scaled(master[0]))
        listed.append(weights)
    _step(call, specs.Group(rule, tuple(listed), 0, lr, step), numbers, given["noop_flag"], given.get("inv_scale"))


@not_compiled
def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Flag,
    tensor_lists: Lists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: bool,
    weight_decay: float,
) -> None:
    """For [gradients, parameters, exp_avgs, exp_avg_sqs], and optionally masters. `mode` is 1 for AdamW, 0 for L2."""
    _adam("multi_tensor_adam", (4, 5), locals())


@not_compiled
def multi_tensor_adam_param_remainder(
    chunk_size: int,
    noop_flag: Flag,
    tensor_lists: Lists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: bool,
    weight_decay: float,
) -> None:
    """The same for BF16 parameters, whose fifth list holds int16 remainders."""
    _adam("multi_tensor_adam_param_remainder", (5,), locals(), remainders=True)


@not_compiled
def multi_tensor_adam_capturable(
    chunk_size: int,
    noop_flag: Flag,
    tensor_lists: Lists,
    lr: torch.Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: torch.Tensor,
    mode: int,
    bias_correction: bool,
    weight_decay: float,
    inv_scale: torch.Tensor,
) -> None:
    """The same with FP32 `lr`, int32 `step` and FP32 `inv_scale`, which multiplies the gradients, on the device."""
    _adam("multi_tensor_adam_capturable", (4, 5), locals())


multi_tensor_adam_capturable_master = multi_tensor_adam_capturable


@not_compiled
def multi_tensor_sgd(
    chunk_size: int,
    noop_flag: Flag,
    tensor_lists: Lists,
    wd: float,
    momentum: float,
    dampening: float,
    lr: float,
    nesterov: bool,
    first_run: bool,
    wd_after_momentum: bool,
    scale: float,
) -> None:
    """For [gradients, weights, momentum buffers], and optionally copies of the weights to write in another dtype.

    `scale` multiplies the gradients. With `first_run`, the buffers start from them.
    """
    call = _ListCall("multi_tensor_sgd", chunk_size, tensor_lists, (3, 4), 1)
    options = {"lr": lr, "weight_decay": wd, "momentum": momentum, "dampening": dampening, "nesterov": nesterov}
    rule, numbers = _rules.sgd(call.op, options, bool(wd_after_momentum))
    listed = []
    for index, (g, w, m, *copy) in enumerate(zip(*map(call.slots, range(len(tensor_lists))), strict=True)):
        weights = specs.Weights(f"parameter {index}", g, w, specs.Scaled(m) if rule.states else None)
        listed.append(weights._replace(parameter=copy[0], master=specs.Scaled(w)) if copy else weights)
    rate = call.add("lr", lr) if isinstance(lr, torch.Tensor) else None
    numbers = numbers._replace(gradient_factor=_arguments.number(call.op, "scale", scale))
    _step(call, specs.Group(rule, tuple(listed), lr=rate, first_run=bool(first_run)), numbers, noop_flag)
