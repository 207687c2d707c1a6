"""Recomputation that repeats the first run's quantization."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle.distributed.fleet import utils

from narrowgauge import _arguments
from narrowgauge.paddle import _autocast, _scaling

_OP = "recompute"


def recompute(
    function: Callable[..., Any], *args: Any, use_reentrant: bool = True, preserve_rng_state: bool = True, **kwargs: Any
) -> Any:
    """Returns `function(*args, **kwargs)`, keeps only its arguments, and runs it again in backward.

    It is Paddle's `recompute`, whose options it takes. The second run has the first one's recipe, scales and cached
    weights, and records no amax, so outputs, gradients and state are those of a plain call.
    """
    if not callable(function):
        raise TypeError(f"{_OP}: function is {_arguments.show(function)}. Pass a layer or a function.")
    offloaded = _offloaded(args, kwargs.pop("offload_indices", ()), use_reentrant)
    if not paddle.is_grad_enabled():
        return function(*args, **kwargs)

    # Paddle follows only positional tensors. Those that need no gradient can stay in the closure.
    arguments = paddle.utils.flatten((args, kwargs))
    structure = paddle.utils.map_structure(lambda _: None, (args, kwargs))
    places = [
        place
        for place, value in enumerate(arguments)
        if isinstance(value, paddle.Tensor) and (value.requires_grad or id(value) in offloaded)
    ]
    inputs = [arguments[place] for place in places]
    for place in places:
        arguments[place] = None
    region, tape, is_first_run = _autocast.current.region, _autocast.Tape(_autocast.current.tape), True

    def run(*tensors: paddle.Tensor) -> Any:
        nonlocal is_first_run
        given = dict(zip(places, tensors[1:], strict=True))
        values = [given.get(place, value) for place, value in enumerate(arguments)]
        positional, named = paddle.utils.pack_sequence_as(structure, values)
        if is_first_run:
            is_first_run = False
            with _autocast.within(region, tape):
                return function(*positional, **named)
        tape.rewind()
        with _autocast.within(region._replace(is_open=True), tape):
            results = function(*positional, **named)
        if use_reentrant:
            _scaling.gradients.expect_inner_run()
        return results

    options: dict[str, Any] = {"use_reentrant": use_reentrant, "preserve_rng_state": preserve_rng_state}
    if offloaded:
        options["offload_indices"] = [1 + index for index, tensor in enumerate(inputs) if id(tensor) in offloaded]
    return utils.recompute(run, _anchor(), *inputs, **options)


def _anchor() -> paddle.Tensor:
    """An input that wants a gradient, without which the parameters would get none. Backward reaches it last."""
    anchor = paddle.empty([0])
    anchor.stop_gradient = False
    anchor._register_backward_hook(_scaling.gradients.hook)
    return anchor


def _offloaded(args: tuple[Any, ...], indices: Any, use_reentrant: bool) -> set[int]:
    """The identities of the tensors that are to wait in the host's memory."""
    if indices and not use_reentrant:
        raise ValueError(f"{_OP}: offload_indices is {indices}, but use_reentrant is False. Leave one out.")
    tensors = {index: id(value) for index, value in enumerate(args) if isinstance(value, paddle.Tensor)}
    if not set(indices) <= tensors.keys():
        raise ValueError(f"{_OP}: offload_indices is {indices}. Pass positions of tensors, from {list(tensors)}.")
    return {tensors[index] for index in indices}
