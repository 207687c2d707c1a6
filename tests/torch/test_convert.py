"""`convert` on PyTorch's and Hugging Face's models."""

import copy
import pickle

import pytest
import torch
import transformers
from layer_harness import CURRENT, DELAYED, Subject, assert_same_bits, assert_within, bound_for, noise, quantizing, step
from torch import nn
from transformers.pytorch_utils import Conv1D

import narrowgauge.torch as ng

MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=50,
            hidden_size=32,
            intermediate_size=48,
            num_hidden_layers=2,
            num_attention_heads=2,
            tie_word_embeddings=True,
        )
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    ),
}
LAYERS = {"Linear": lambda: nn.Linear(64, 96), "Conv1D": lambda: Conv1D(96, 64)}


def converted(model, **options):
    ng.convert(model, min_size=0, **options)
    return model


def loss_and_gradients(model, tokens):
    loss = model.eval()(tokens, labels=tokens).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("recipe", [None, CURRENT], ids=["plain", "current"])
def test_a_converted_layer_matches_float64(kind, recipe, device):
    subject, layer = Subject("Linear", device), LAYERS[kind]().to(device)
    layout = torch.t if kind == "Conv1D" else torch.clone
    layer.load_state_dict({"weight": layout(subject.module.weight), "bias": subject.module.bias})
    expected, _ = subject.expect(subject.input(), recipe)
    actual = step(converted(layer), subject.input(), recipe)
    assert_within(
        actual, expected | {"weight": layout(expected["weight"])}, bound_for("Linear", torch.float32, recipe, device)
    )
    assert layer.weight.grad.is_contiguous()


@pytest.mark.parametrize(("name", "layers"), [("llama", 15), ("gpt2", 9)])
def test_a_model_keeps_its_parameters_ties_and_results(name, layers, device):
    model = MODELS[name]().to(device)
    original, parameters = copy.deepcopy(model), dict(model.named_parameters(remove_duplicate=False))

    table = ng.convert(model, min_size=0)

    assert [row.converted for row in table] == [True] * layers
    assert all(isinstance(model.get_submodule(row.name), ng.Linear) for row in table)
    assert all(parameters.pop(key) is value for key, value in model.named_parameters(remove_duplicate=False))
    assert not parameters
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_same_bits(model.state_dict(), original.state_dict())
    tokens = torch.randint(50, (2, 9), device=device)
    assert_within(loss_and_gradients(model, tokens), loss_and_gradients(original.double(), tokens), 1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_hugging_face_saves_and_loads_a_converted_model(name, tmp_path):
    model, tokens = converted(MODELS[name]()), torch.randint(50, (2, 9))
    with quantizing(CURRENT):
        model(tokens)
    model.save_pretrained(tmp_path)
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_same_bits(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", MODELS)
def test_on_the_meta_device(name):
    source = MODELS[name]()
    with torch.device("meta"):
        model = converted(MODELS[name]())
    assert all(parameter.is_meta for parameter in model.parameters())
    model.load_state_dict(source.state_dict(), assign=True)
    for key, buffer in source.named_buffers():
        owner, _, leaf = key.rpartition(".")
        setattr(model.get_submodule(owner), leaf, buffer)
    tokens = torch.randint(50, (2, 9))
    torch.testing.assert_close(model.eval()(tokens).logits, source.eval()(tokens).logits)


@pytest.mark.parametrize("reentrant", [False, True])
def test_hugging_faces_activation_checkpointing(reentrant, device):
    models, tokens = [converted(MODELS["llama"]()).to(device)], torch.randint(50, (2, 9), device=device)
    models.append(copy.deepcopy(models[0]))
    enable = getattr(models[1], "activation_checkpointing_enable", None) or models[1].gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    for model in models:
        with ng.autocast(recipe=ng.recipe.DelayedScaling()):
            loss = model.train()(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
    assert_within(*({name: p.grad for name, p in model.named_parameters()} for model in models), 1e-5)


def test_it_is_initialized_as_before():
    layer = converted(nn.Linear(8, 5, device="meta")).to_empty(device="cpu")
    expected = nn.Linear(8, 5)
    for module in (layer, expected):
        torch.manual_seed(1)
        module.reset_parameters()
    assert_same_bits(layer.state_dict(), expected.state_dict())


def test_hooks_and_their_handles_still_work():
    layer, calls = nn.Linear(4, 4), []
    handles = [
        layer.register_forward_pre_hook(lambda *_: calls.append("before")),
        layer.register_forward_hook(lambda *_: calls.append("after")),
        layer.register_full_backward_hook(lambda *_: calls.append("backward")),
        layer.weight.register_hook(lambda _: calls.append("weight")),
    ]
    step(converted(layer), noise((3, 4), 1), CURRENT)
    for handle in handles:
        handle.remove()
    step(layer, noise((3, 4), 1), CURRENT)
    assert sorted(calls) == ["after", "backward", "before", "weight"]


def test_a_missing_bias_stays_none_and_may_be_added():
    layer, x = converted(nn.Linear(4, 3, bias=False)), noise((2, 4), 1)
    assert layer.bias is None
    assert isinstance(layer, nn.Linear)
    for bias in (None, nn.Parameter(torch.ones(3)), None):
        layer.bias = bias
        torch.testing.assert_close(layer(x), nn.functional.linear(x, layer.weight, bias))


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_continues_alike(kind, clone):
    layer, x = converted(LAYERS[kind]()), noise((5, 64), 1)
    step(layer, x, DELAYED)
    assert_same_bits(step(clone(layer), x, DELAYED), step(layer, x, DELAYED))


def test_the_class_builds_a_layer_from_the_originals_arguments():
    layer, x = type(converted(Conv1D(2, 2)))(5, 3), noise((4, 3), 1)
    torch.testing.assert_close(layer(x), x @ layer.weight + layer.bias)


def test_small_layers_are_left_alone_unless_asked():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(8192, 8192), nn.Linear(100_000, 64), nn.Linear(300, 600))
    assert [row.converted for row in ng.convert(model)] == [True, False, False]
    assert str(ng.convert(model, min_size=400)).splitlines() == [
        "layer  in      out   converted  quantized  reason",
        "0      8192    8192  no         no         it is a narrowgauge layer already",
        "1      100000  64    no         no         size 128 is below min_size 400",
        "2      300     600   yes        no         size 400 reaches min_size 400",
        "1 of 3 linear layers converted",
    ]
    assert type(model[1]) is nn.Linear


@pytest.mark.parametrize("skip", [["alias"], ("a*s",), lambda name, module: name == "alias"])
def test_a_shared_layer_is_one_row_and_skipped_by_any_name(skip):
    shared = nn.Linear(2, 2)
    table = ng.convert(
        nn.ModuleDict({"first": shared, "other": nn.Linear(2, 2), "alias": shared}), min_size=0, skip=skip
    )
    assert [(row.name, row.converted) for row in table] == [("first", False), ("other", True)]


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def wrapped():
    layer = nn.Linear(2, 2)
    layer.forward = torch.relu
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubled(2, 2), "Doubled has a forward of its own"),
        (wrapped, "forward is wrapped"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), "parametrized"),
        (lambda: nn.Linear(2, 2, dtype=torch.float64), "torch.float64"),
        (lambda: nn.LazyLinear(2), "UninitializedParameter"),
        (lambda: nn.MultiheadAttention(4, 2), "never calls it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_converted_is_left_with_a_reason(make, reason):
    model = make()
    (row,) = ng.convert(model, min_size=0)
    assert not row.converted
    assert reason in row.reason
    assert not any(isinstance(module, ng.Linear) for module in model.modules())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"skip": ["0", "head"]}, ValueError, "convert: skip has the pattern 'head', which matches no.*such as '1'"),
        ({"skip": "0"}, TypeError, "convert: skip is '0'. Pass a list"),
        ({"min_size": -1}, ValueError, "convert: min_size is -1"),
        ({"model": {}}, TypeError, "convert: model is of type dict"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(options, error, message):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with pytest.raises(error, match=message):
        ng.convert(**{"model": model, "min_size": 0} | options)
    assert [type(layer) for layer in model] == [nn.Linear, nn.Linear]


@pytest.mark.parametrize(("kind", "keyword"), [("Linear", "input"), ("Conv1D", "x")])
def test_the_input_keeps_its_keyword(kind, keyword):
    layer, arguments = LAYERS[kind](), {keyword: noise((5, 64), 1)}
    expected = layer(**arguments)
    torch.testing.assert_close(converted(layer)(**arguments), expected)
