"""The C entries of the modal filters, in awkward layouts and between guard bytes."""

import pytest
import torch

from support.c_api import Api, ApiError, ModalMixerTensors
from support.layouts import LAYOUTS, blank, laid_out
from support.modal import (
    BOUNDS,
    assert_mixer_near,
    assert_near,
    differentiate,
    exact_filter,
    exact_mixer,
    in_float64,
    make_inputs,
    make_modes,
    upstream_for,
)
from support.signals import REAL

FIR, CORRELATION = 1, 2


def tensors(history=None, modes=None, **others):
    return ModalMixerTensors(initial_history=history, initial_modes=modes, **others)


def blanks(tensors, layout="dense"):
    return [blank(tensor.shape, tensor.dtype, layout) for tensor in tensors]


def check_mixer(device, inputs, layout, order=FIR):
    upstream = upstream_for(inputs)
    exact = differentiate(exact_mixer, in_float64(inputs), upstream)
    if order == CORRELATION:
        inputs = inputs | {"projection_weight": inputs["projection_weight"].flip(-1)}
        exact[1]["projection_weight"] = exact[1]["projection_weight"].flip(-1)
    given = tensors(**{name: laid_out(tensor, layout) for name, tensor in inputs.items()})
    results = blanks(upstream, layout)
    gradients = dict(zip(inputs, blanks(inputs.values(), layout), strict=True))
    Api(device).modal_mixer(given, order, *results)
    Api(device).modal_mixer_backward(*(laid_out(grad, layout) for grad in upstream), given, order, tensors(**gradients))
    assert_mixer_near((results, gradients), exact, inputs["x"].dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_mixer(device, dtype, layout):
    check_mixer(device, make_inputs(dtype, 2603), layout)


@pytest.mark.parametrize("taps", [3, 9])
@pytest.mark.parametrize("length", [1, 40])
def test_mixer_in_correlation_order(device, length, taps):
    check_mixer(device, make_inputs(torch.bfloat16, length, taps=taps), "pitched", CORRELATION)


@pytest.mark.parametrize("length", [3, 600])
def test_mixer_with_all_that_is_optional_left_out(device, length):
    inputs = dict(list(make_inputs(torch.float32, length).items())[:4])
    grad_y = upstream_for(inputs)[0]
    y, grad_residues = blanks([grad_y, inputs["residues"]])
    Api(device).modal_mixer(tensors(**inputs), FIR, y, None, None)
    Api(device).modal_mixer_backward(grad_y, None, None, tensors(**inputs), FIR, tensors(residues=grad_residues))
    exact = differentiate(exact_mixer, in_float64(inputs), [grad_y])
    assert_mixer_near(([y], {"residues": grad_residues}), exact, torch.float32)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_filter(device, dtype, layout):
    modes = make_modes(3, 5, torch.promote_types(dtype, torch.float32))
    grad = torch.randn(3, 4099).to(dtype)
    given = [laid_out(tensor, layout) for tensor in modes]
    h, *gradients = blanks([grad, *modes], layout)
    Api(device).implicit_filter(*given, h)
    Api(device).implicit_filter_backward(laid_out(grad, layout), *given, *gradients)
    (exact,), exact_gradients = exact_filter(*modes, grad)
    assert_near(h, exact, BOUNDS[dtype], "h")
    for gradient, (name, expected) in zip(gradients, exact_gradients.items(), strict=True):
        assert_near(gradient, expected, BOUNDS[gradient.dtype], f"the gradient of {name}")


def test_bad_input_is_named():
    ng, inputs = Api("cpu"), make_inputs(torch.float32, 5)
    given, (y, history, modes) = tensors(**inputs), blanks(upstream_for(inputs))
    no_skip = tensors(**inputs | {"skip": None})
    grad_y = torch.zeros(y.shape)
    cases = {
        "ng_modal_mixer: tap_order is 0": lambda: ng.modal_mixer(given, 0, y, None, None),
        "ng_modal_mixer: inputs is NULL": lambda: ng.modal_mixer(None, FIR, y, None, None),
        "ng_modal_mixer: y has shape": lambda: ng.modal_mixer(given, FIR, blank((2, 6, 5)), None, None),
        "the final state's history has shape": lambda: ng.modal_mixer(given, FIR, y, modes, history),
        "initial_modes.*final_modes|final_modes.*initial_modes": lambda: ng.modal_mixer(
            given, FIR, y, None, inputs["modes"]
        ),
        "ng_modal_mixer_backward: grad_x has shape": lambda: ng.modal_mixer_backward(
            grad_y, None, None, given, FIR, tensors(x=y)
        ),
        "ng_modal_mixer_backward: .*skip": lambda: ng.modal_mixer_backward(
            grad_y, None, None, no_skip, FIR, tensors(skip=blank([2]))
        ),
        r"ng_implicit_filter: h has shape \[3, 9\]": lambda: ng.implicit_filter(*make_modes(2, 4), blank((3, 9))),
        "ng_implicit_filter_backward: grad_residues has shape": lambda: ng.implicit_filter_backward(
            torch.zeros(2, 9), *make_modes(2, 4), None, blank((2, 5))
        ),
    }
    for message, call in cases.items():
        with pytest.raises(ApiError, match=message):
            call()
