"""`make_graphed_callables`: forward and backward passes as CUDA graphs, with the results of eager mode."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree

from narrowgauge import _arguments
from narrowgauge.recipe import Recipe
from narrowgauge.torch import _autocast
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch.graphs import _schedule
from narrowgauge.torch.graphs._caches import WeightCache
from narrowgauge.torch.graphs._capture import Arguments, capture
from narrowgauge.torch.graphs._effects import CacheKey
from narrowgauge.torch.graphs._graphed import Graphed
from narrowgauge.torch.graphs._parameters import Parameters, modules_behind
from narrowgauge.torch.graphs._sample import Subject
from narrowgauge.torch.graphs._schedule import OP
from narrowgauge.torch.graphs._signature import defaults_of

__all__ = ["make_graphed_callables"]


@not_compiled
def make_graphed_callables(
    modules: Callable[..., Any] | Sequence[Callable[..., Any]],
    sample_args: Sequence[Any],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    sample_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    fp8_enabled: bool | Sequence[bool] | None = None,
    fp8_calibrating: bool | None = None,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    fp8_weight_caching: bool | None = None,
    enabled: bool | Sequence[bool] | None = None,
    calibrating: bool | None = None,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
    cache_quantized_params: bool | None = None,
    _order: Sequence[float] | None = None,
    _num_layers_per_chunk: int | Sequence[int] | None = None,
    pool: Any = None,
    retain_graph_in_backward: bool = False,
    _reuse_graph_input_output_buffers: bool = False,
) -> Any:
    """Captures the forward and the backward pass of a callable, or of a tuple of them in the order that they run in.

    A module is returned with the graphs as its `forward`. Otherwise, and with `_order`, each sample gives a new
    callable. Either has `backward_dw()` and `reset()`. Capturing changes no scale, gradient, cache or generator. On the
    CPU, calls are checked alike and run eagerly.

    `enabled`, `calibrating` and `recipe` are those of `autocast`, but `enabled` defaults to False and may be one for
    each callable. With `cache_quantized_params`, each call must pass `is_first_microbatch`. The `fp8_` arguments are
    older names of the next five.

    `_order` is a pipeline's schedule: `c` is a forward pass of chunk `c`, counted from 1, `-c` a backward pass, and
    `-c - 0.5` its delayed weight gradients. There is then a sample for each chunk, microbatch and layer, in that
    nesting. `_reuse_graph_input_output_buffers` returns copies of the results, so that graphs can share their memory.
    """
    enabled = _renamed("fp8_enabled", fp8_enabled, "enabled", enabled)
    calibrating = _renamed("fp8_calibrating", fp8_calibrating, "calibrating", calibrating)
    recipe = _renamed("fp8_recipe", fp8_recipe, "recipe", recipe)
    group = _renamed("fp8_group", fp8_group, "amax_reduction_group", amax_reduction_group)
    caching = _renamed("fp8_weight_caching", fp8_weight_caching, "cache_quantized_params", cache_quantized_params)
    # A first pass fills the caches, which is not the pass that is captured.
    passes = max(_arguments.count(OP, "num_warmup_iters", num_warmup_iters), 1) + bool(caching)

    several = isinstance(modules, tuple | list)
    callables: list[Any] = list(modules) if isinstance(modules, tuple | list) else [modules]
    _check_callables(callables, _order is None)
    if _order is not None:
        schedule = _schedule.interleaved(_order, _num_layers_per_chunk, len(callables))
    elif _num_layers_per_chunk is not None:
        raise ValueError(f"{OP}: _num_layers_per_chunk is {_num_layers_per_chunk!r}, but _order is None. Pass both.")
    else:
        schedule = _schedule.in_sequence(len(callables))
    arguments = _read_samples(sample_args, sample_kwargs, len(schedule.callables), several)
    with _arguments.on_behalf_of(OP):
        contexts = [
            _autocast.autocast(each, bool(calibrating), recipe, group, _graph=True)
            for each in _for_each_callable(enabled, len(callables))
        ]

    roots = [modules_behind(each) for each in callables]
    device = _device_of(arguments, roots)
    installs = [_order is None and isinstance(each, torch.nn.Module) for each in callables]
    for each, installed in zip(callables, installs, strict=True):
        if installed and isinstance(getattr(each.forward, "__self__", None), Graphed):
            each.reset()
    differentiable = torch.is_grad_enabled()
    caches: dict[CacheKey, WeightCache] | None = {} if caching else None
    with torch.inference_mode(False):
        subjects = [
            Subject(
                name=getattr(each, "__name__", type(each).__name__),
                function=each.forward if installed else each,
                defaults=defaults_of(each.forward if isinstance(each, torch.nn.Module) else each),
                parameters=Parameters(behind),
                autocast=context,
                caches=caches,
                device=device,
                dtype=torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None,
                differentiable=differentiable,
                allow_unused_input=bool(allow_unused_input),
                retains_graph=bool(retain_graph_in_backward),
            )
            for each, installed, behind, context in zip(callables, installs, roots, contexts, strict=True)
        ]
        replays = capture(subjects, arguments, schedule, passes, pool, lends=not _reuse_graph_input_output_buffers)

    results = []
    for index, replay in zip(schedule.callables, replays, strict=True):
        graphed = Graphed(subjects[index], roots[index], replay)
        results.append(graphed.install() if installs[index] else graphed)
    return tuple(results) if several else results[0]


def _renamed(old_name: str, old: Any, name: str, new: Any) -> Any:
    if old is None:
        return new
    if new is not None:
        raise ValueError(f"{OP}: {old_name} is {old!r} and {name} is {new!r}, but they are one option. Pass {name}.")
    warnings.warn(f"{OP}: {old_name} is now called {name}.", DeprecationWarning, stacklevel=3)
    return old


def _for_each_callable(enabled: bool | Sequence[bool] | None, count: int) -> Sequence[bool]:
    if not isinstance(enabled, Sequence):
        return [enabled or False] * count
    if len(enabled) != count:
        raise ValueError(f"{OP}: enabled is {enabled!r}, but modules has {count} callables. Pass one for each.")
    return enabled


def _check_callables(callables: list[Any], become_forward: bool) -> None:
    if not callables:
        raise ValueError(f"{OP}: modules is empty. Pass a callable, or a tuple of them.")
    for index, each in enumerate(callables):
        if not callable(each):
            raise TypeError(f"{OP}: modules[{index}] is {_arguments.show(each)}. Pass a module or a function.")
        if not isinstance(each, torch.nn.Module):
            continue
        if become_forward and any(each is other for other in callables[:index]):
            raise ValueError(
                f"{OP}: modules[{index}] is listed twice, but a module has one forward. Pass it once, with an _order "
                "that runs it twice."
            )
        hooks = each._forward_pre_hooks, each._forward_hooks, each._backward_pre_hooks, each._backward_hooks
        if not become_forward and any(hooks):
            raise ValueError(
                f"{OP}: modules[{index}] has hooks, which its graphs would not call when _order is given. Remove them."
            )


def _read_samples(sample_args: Any, sample_kwargs: Any, count: int, several: bool) -> list[Arguments]:
    if not several:
        sample_args, sample_kwargs = [sample_args], None if sample_kwargs is None else [sample_kwargs]
    sample_kwargs = [{}] * count if sample_kwargs is None else sample_kwargs
    for name, samples, kinds, remedy in (
        ("sample_args", sample_args, tuple | list, "a tuple"),
        ("sample_kwargs", sample_kwargs, Mapping, "a dict"),
    ):
        if not isinstance(samples, tuple | list) or not all(isinstance(sample, kinds) for sample in samples):
            raise TypeError(f"{OP}: {name} is not {remedy} of arguments for each sample. Pass {remedy}, even for one.")
        if len(samples) != count:
            raise ValueError(
                f"{OP}: {name} has {len(samples)} samples, but {count} are needed. Pass a tuple of modules, and a "
                "sample for each of them in each microbatch."
            )
    return [(tuple(args), kwargs) for args, kwargs in zip(sample_args, sample_kwargs, strict=True)]


def _device_of(arguments: list[Arguments], roots: list[list[torch.nn.Module]]) -> torch.device:
    tensors = [leaf for leaf in _pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    tensors += [parameter for modules in roots for module in modules for parameter in module.parameters()]
    devices = {tensor.device for tensor in tensors}
    if len(devices) != 1 or (device := next(iter(devices))).type not in ("cpu", "cuda"):
        raise ValueError(
            f"{OP}: the samples' tensors and the parameters are on {sorted(map(str, devices))}. "
            "Put them all on one GPU, or on the CPU."
        )
    return device
