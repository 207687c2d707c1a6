"""Fusible operations as modules: the container, parameters, checkpoints, operations in Python, and bad input."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
from layer_harness import CURRENT, DELAYED, assert_same_bits, assert_within, noise, scaling_states, step
from ops_harness import EVERY_RECIPE, Gain, Swap, run, sequential

import narrowgauge.torch as ng
from narrowgauge.torch import ops

SHAPE = (16, 32)


def mlp(**options):
    return [ops.LayerNorm(32), ops.Linear(32, 64, **options), ops.SwiGLU(), ops.Linear(32, 32, **options)]


def test_the_container():
    a, b, c = ops.GELU(), ops.ReLU(), torch.nn.Tanh()
    model = ops.Sequential({"a": a, "b": b})
    assert (model.a, model[-1], len(model)) == (a, b, 2)
    tail = ops.Sequential(a, b, c)[1:].append(a)
    assert list(tail) == [b, c, a]
    tail += [b]
    assert tail.pop(0) is b
    for joined in (tail + torch.nn.ModuleList([c]), tail * 2, tail[:1]):
        assert type(joined) is ops.Sequential
    assert list(tail + torch.nn.ModuleList([c])) == [c, a, b, c]
    x = torch.ones(3)
    assert ops.Sequential()(x) is x


def test_weights_start_as_pytorchs_do_inside_the_trackers_fork():
    class Tracker:
        @contextlib.contextmanager
        def fork(self):
            torch.manual_seed(7)
            yield

    ours = ops.Linear(32, 8, device="cpu", rng_state_tracker_function=Tracker)
    torch.manual_seed(7)
    torch.testing.assert_close(ours.weight, torch.nn.Linear(32, 8).weight)
    assert not ours.bias.any()


@pytest.mark.parametrize("quantized", [False, True])
def test_meta_parameters_get_values_when_first_run(quantized, device):
    with ng.quantized_model_init(quantized, CURRENT):
        model = ops.Sequential(ops.LayerNorm(32, device="meta"), ops.Linear(32, 8, device="meta"))
    model[0].weight = given = torch.nn.Parameter(torch.full((32,), 2.0, device=device))
    held = list(model.parameters())
    step(model, noise(SHAPE, 1, device=device), CURRENT)
    assert all(a is b and a.grad.any() for a, b in zip(held, model.parameters(), strict=True))
    assert given.unique().item() == 2
    assert 0.1 < model[1].weight.abs().max() < 0.18
    assert isinstance(model[1].weight, ng.QuantizedTensor) == quantized


@pytest.mark.parametrize("recipe", ["current", "block", "mxfp8", "nvfp4"])
def test_quantized_weights_give_the_bits_of_plain_ones(recipe, device):
    recipe, plain = EVERY_RECIPE[recipe], sequential(*mlp(), device=device)
    with ng.quantized_model_init(recipe=recipe):
        model = ops.Sequential(*mlp(device=device)).to(device)
    model.load_state_dict(plain.state_dict())
    assert isinstance(model[1].weight, ng.QuantizedTensor)
    x = noise(SHAPE, 1, device=device)
    assert torch.equal(step(model, x, recipe)["output 0"], step(plain, x, recipe)["output 0"])
    assert torch.equal(model[3].weight.grad, plain[3].weight.grad)


def test_main_grad(device):
    plain, model = sequential(*mlp(), device=device), sequential(*mlp(accumulate_into_main_grad=True), device=device)
    x = noise(SHAPE, 1, device=device)
    with pytest.raises(ValueError, match=r"Sequential: .* has no main_grad\. Set weight\.main_grad"):
        step(model, x)
    for linear in (model[1], model[3]):
        linear.weight.main_grad = torch.ones_like(linear.weight)
    model[3].weight.overwrite_main_grad = True
    model[3].weight.grad_added_to_main_grad = False
    step(plain, x)
    step(model, x)
    torch.testing.assert_close(model[1].weight.main_grad, 1 + plain[1].weight.grad)
    torch.testing.assert_close(model[3].weight.main_grad, plain[3].weight.grad)
    assert model[1].weight.grad is None
    assert model[3].weight.grad_added_to_main_grad


@pytest.mark.parametrize("how", ["state dict", "deepcopy", "pickle"])
def test_a_copy_goes_on_with_the_same_bits(how, device):
    def build():
        return ops.Sequential(*mlp(), ops.Quantize(True, True)).to(device)

    model, x = build(), noise(SHAPE, 1, device=device)
    step(model, x, DELAYED)
    if how == "state dict":
        (other := build()).load_state_dict(model.state_dict())
    else:
        other = copy.deepcopy(model) if how == "deepcopy" else pickle.loads(pickle.dumps(model))
    assert scaling_states(other)["4.", "bwd"][0][0] != 1
    assert_same_bits(step(other, x, DELAYED), step(model, x, DELAYED))


def test_linear_has_transformer_engines_keys_and_loads_pytorchs():
    model, theirs = ops.Sequential(ops.Linear(4, 3, device="cpu")), torch.nn.Sequential(torch.nn.Linear(4, 3))
    assert list(model.state_dict()) == ["0.basic_ops.0.weight", "0.basic_ops.1.bias"]
    model.load_state_dict(theirs.state_dict())
    x = noise((2, 4), 1)
    torch.testing.assert_close(model(x), theirs(x))
    with pytest.raises(RuntimeError, match=r"has shape \[5\], but this module needs \[3\]"):
        model.load_state_dict({"0.weight": torch.zeros(3, 4), "0.bias": torch.zeros(5)})
    torch.testing.assert_close(model(x), theirs(x))
    model[0].bias = torch.nn.Parameter(theirs[0].bias + 1)
    torch.testing.assert_close(model(x), theirs(x) + 1)


def test_transformer_engines_extra_state_loads():
    def pickled(**directions):
        return torch.frombuffer(bytearray(pickle.dumps(directions)), dtype=torch.uint8)

    forward = {"scale_fwd": torch.tensor([4.0, 8.0]), "amax_history_fwd": torch.full((4, 2), 3.0)}
    backward = {"scale_bwd": torch.tensor([16.0]), "amax_history_bwd": torch.full((4, 1), 5.0)}
    model = ops.Sequential(ops.BasicLinear(4, 3, device="cpu"), ops.GELU(), ops.Quantize(False, True))
    states = pickled(forward=forward, backward=backward), pickled(), pickled(backward=backward)
    model.load_state_dict(model.state_dict() | {f"{i}._extra_state": state for i, state in enumerate(states)})
    found = {key: (scale.tolist(), history[-1].tolist()) for key, (scale, history) in scaling_states(model).items()}
    assert found == {
        ("0.", "fwd"): ([4, 8, 1], [3, 3, 0]),
        ("0.", "bwd"): ([16, 1], [5, 0]),
        ("2.", "fwd"): ([1, 1, 1], [0, 0, 0]),
        ("2.", "bwd"): ([16, 1], [5, 0]),
    }


def test_modules_that_have_run_are_freed_without_the_collector():
    model = sequential(*mlp(), device="cpu")
    for module in (model, model[0], model[1]):
        step(module, noise(SHAPE, 1), DELAYED)
    references = [weakref.ref(part) for part in (model[0].weight, model[1].weight)]
    gc.disable()
    try:
        del model, module
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_operations_in_python(device):
    model = ops.Sequential(ops.AddExtraInput(), ops.FusedOperation([Gain(), Swap(), ops.ReLU()]), ops.AddExtraInput())
    x, *extras = (noise(SHAPE, seed, device=device).requires_grad_() for seed in range(4))
    actual = run(model.to(device), x, *extras)
    model.forward = lambda x, a, b, c: ((2 * b).relu() + c, 3 * model[1].basic_ops[0].gain * (x + a))
    assert_within(actual, run(model, x, *extras), 1e-5)


X = torch.ones(2, 3, 8)
REFUSALS = [
    (lambda: ops.Sequential(ops.AddExtraInput())(X), ValueError, "Sequential: it was given 0 extra inputs. Pass 1"),
    (lambda: ops.GELU()(X, X), ValueError, "GELU: it was given 1 extra inputs. Pass 0"),
    (lambda: ops.Sequential([ops.GELU()]), TypeError, "Sequential: entry 0 is of type list"),
    (lambda: ops.GELU()([1.0]), TypeError, "GELU: the input is of type list"),
    (lambda: ops.Identity()([1.0]), TypeError, "Identity: the input is of type list"),
    (lambda: ops.GELU()(X.long()), ValueError, "GELU: the input has dtype int64"),
    (lambda: ops.AddExtraInput()(X, 1.0), TypeError, "AddExtraInput: the extra input is of type float"),
    (lambda: ops.AddExtraInput()(X, X[0]), ValueError, r"AddExtraInput: the extra input has shape \[3, 8\].*expand"),
    (
        lambda: ops.Sequential(ops.Linear(8, 4, device="cpu"), ops.AddExtraInput())(X, X),
        ValueError,
        r"AddExtraInput: the extra input has shape \[2, 3, 8\], but what it is added to has \[2, 3, 4\]",
    ),
    (
        lambda: ops.Sequential(ops.SwiGLU(), ops.BasicLinear(8, 4, device="cpu"))(X),
        ValueError,
        r"BasicLinear: the input has shape \[2, 3, 4\], but weight has shape \[4, 8\]",
    ),
    (
        lambda: ops.Sequential(ops.BasicLinear(8, 4, device="cpu"), ops.Bias(5, device="cpu"))(X),
        ValueError,
        r"Bias: the input has shape \[2, 3, 4\], but bias has 5 elements",
    ),
    (lambda: ops.SwiGLU()(X[..., :7]), ValueError, r"SwiGLU: the input has shape \[2, 3, 7\].*even"),
    (lambda: ops.Reshape((-1, -1)), ValueError, r"Reshape: shape is \(-1, -1\)"),
    (lambda: ops.Reshape((5, -1))(X), ValueError, r"Reshape: shape is \[5, -1\].*48 elements"),
    (lambda: ops.Sequential(ops.ReLU(), ops.Reshape((5, -1)))(X), ValueError, r"Reshape: shape is \[5, -1\].*48 elem"),
    (lambda: ops.Dropout(1.5), ValueError, "Dropout: p is 1.5"),
    (lambda: ops.ConstantScale("2"), ValueError, "ConstantScale: scale is '2'"),
    (lambda: ops.ClampedSwiGLU(limit=-1), ValueError, "ClampedSwiGLU: limit is -1"),
    (lambda: ops.Linear(4, 4, dtype=torch.int8), ValueError, "Linear: dtype is torch.int8"),
    (lambda: ops.Linear(4, 4, tensor_parallel_mode="rows"), ValueError, "^Linear: tensor_parallel_mode is 'rows'"),
    (lambda: ops.BasicLinear(4, 4, userbuffers_options={}), ValueError, "BasicLinear: userbuffers_options"),
    (lambda: setattr(ops.Linear(4, 4, bias=False), "bias", X), ValueError, "Linear: bias is being set"),
    (lambda: ops.AllGather(2), TypeError, "AllGather: process_group is of type int"),
    (lambda: ops.FusedOperation([]), ValueError, r"FusedOperation: basic_ops is \[\]"),
    (lambda: ops.BasicOperation()(X), NotImplementedError, "BasicOperation: it has no op_forward"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[case[2][:30] for case in REFUSALS])
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
