"""Bad options and bad input: each is an exception that names the op and the argument."""

import inspect

import pytest
import torch
from layer_harness import (
    ATTENTION_KINDS,
    BATCH,
    CURRENT,
    DELAYED,
    FFN,
    HEAD_SIZE,
    HEADS,
    HIDDEN,
    KINDS,
    LENGTH,
    PRODUCT_KINDS,
    SHAPE,
    SIZES,
    Subject,
    build,
    noise,
    relative_error,
    step,
)

import narrowgauge.torch as ng
from narrowgauge.recipe import DelayedScaling, Float8CurrentScaling, Format, QParams

ALL_SIZES = SIZES | {"DotProductAttention": {"num_attention_heads": HEADS, "kv_channels": HEAD_SIZE}}
SOME = torch.zeros(2)


def construct(kind, **options):
    placement = {} if kind == "DotProductAttention" else {"device": "cpu"}
    return getattr(ng, kind)(**ALL_SIZES[kind] | placement | options)


@pytest.mark.parametrize("kind", ["DotProductAttention", *ATTENTION_KINDS])
def test_a_context_parallel_group_must_be_a_group(kind):
    with pytest.raises(TypeError, match=f"^{kind}: cp_group is of type object"):
        construct(kind).set_context_parallel_group(object(), [0, 1], None)


def autocast(**options):
    with ng.autocast(**options):
        pass


def test_a_second_derivative_is_refused():
    x = noise(SHAPE, 1).requires_grad_()
    with pytest.raises(NotImplementedError, match="Linear: create_graph"):
        torch.autograd.grad(construct("Linear")(x).sum(), x, create_graph=True)


BAD_OPTIONS = {
    "in_features": [-1, 2.5, None],
    "out_features": [-1, True],
    "hidden_size": [-1],
    "ffn_hidden_size": [-1],
    "normalized_shape": [-1, (4, "4")],
    "num_attention_heads": [0],
    "num_gqa_groups": [0, 3],
    "kv_channels": [0, (1, 2, 3)],
    "eps": [-1.0, float("nan")],
    "layernorm_epsilon": [-1.0],
    "attention_dropout": [1.5],
    "hidden_dropout": [-0.1],
    "params_dtype": [torch.float64, torch.int8, "bfloat16"],
    "normalization": ["BatchNorm"],
    "activation": ["tanh"],
    "activation_params": [{"limit": 1.0}],
    "parallel_mode": ["diagonal"],
    "symmetric_ar_type": ["three_shot"],
    "parameters_split": ["ab", (), ("a", "a"), ("a", "b", "c", "d", "e"), {"a": 1}, (1, 2), 3],
    "init_method": ["normal"],
    "output_layer_init_method": ["normal"],
    "attn_mask_type": ["upper"],
    "self_attn_mask_type": ["upper"],
    "window_size": [4, (-2, 0), (1.5, 0)],
    "enc_dec_attn_mask_type": ["upper"],
    "enc_dec_window_size": [4],
    "attention_type": ["both"],
    "layer_type": ["both"],
    "softmax_type": ["sparse"],
    "qk_norm_type": ["BatchNorm"],
    "qk_norm_eps": [-1.0],
    "drop_path_rate": [1.5],
    "seq_length": [-1],
    "micro_batch_size": [2.5],
    "qkv_format": ["bhsd"],
    "attn_input_format": ["bhsd"],
    "softmax_scale": ["1"],
    "sm_margin": [-1, {"sideways": 1}],
}


@pytest.mark.parametrize("kind", ALL_SIZES)
def test_bad_options_are_named(kind):
    unnamed = []
    for name in inspect.signature(getattr(ng, kind)).parameters:
        for value in BAD_OPTIONS.get(name, ()):
            with pytest.raises((TypeError, ValueError)) as raised:
                construct(kind, **{name: value})
            if not (str(raised.value).startswith(f"{kind}: ") and name in str(raised.value)):
                unnamed.append((name, value, str(raised.value)))
    assert not unnamed


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (DelayedScaling, "fp8_format", Format.E5M2),
        (DelayedScaling, "margin", "1"),
        (DelayedScaling, "amax_history_len", 0),
        (DelayedScaling, "amax_compute_algo", "mean"),
        (DelayedScaling, "scaling_factor_compute_algo", "max"),
        (DelayedScaling, "interval", 1),
        (Float8CurrentScaling, "fp8_format", "E4M3"),
        (Float8CurrentScaling, "fp8_gemm_fprop", True),
        (Float8CurrentScaling, "fp8_quant_fwd_inp", QParams(stochastic_rounding=True)),
        (QParams, "amax_epsilon", -1),
        (autocast, "recipe", "delayed"),
        (autocast, "recipe", DelayedScaling),
        (autocast, "enabled", CURRENT),
        (ng.RotaryPositionEmbedding, "dim", -2),
    ],
)
def test_bad_arguments_of_recipes_and_functions_are_named(function, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        function(**{name: value})


BAD_INPUTS = {
    "narrow": (lambda x: x[..., :-1], rf"the input has shape \[{LENGTH}, {BATCH}, {HIDDEN - 1}\]"),
    "scalar": (lambda x: x[0, 0, 0], r"the input has shape \[\]"),
    "double": (lambda x: x.double(), "the input has dtype float64"),
    "integer": (lambda x: x.long(), "the input has dtype int64"),
    "bool": (lambda x: x.bool(), "the input has dtype uint8 or bool"),
    "complex": (lambda x: x.cfloat(), "the input has dtype complex64"),
    "fp8": (lambda x: x.to(torch.float8_e4m3fn), "the input has dtype float8_e4m3fn"),
    "meta": (lambda x: x.to("meta"), "the input is on device meta"),
    "sparse": (lambda x: x.to_sparse(), "the input is sparse"),
    "nested": (lambda x: torch.nested.as_nested_tensor(list(x), layout=torch.jagged), "the input is .*nested"),
    "array": (lambda x: x.cpu().numpy(), "the input is of type ndarray"),
    "none": (lambda x: None, "the input is of type NoneType"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_bad_inputs_are_named_and_do_no_harm(kind, device):
    subject = Subject(kind, device)
    subject.module(subject.input())  # A plan of the same shape now exists.
    for spoil, message in BAD_INPUTS.values():
        with pytest.raises((TypeError, ValueError), match=f"^{kind}: {message}"):
            subject.module(spoil(subject.input()))
    subject.check()


def test_a_lazily_negated_input_is_never_read_as_its_memory(device):
    subject = Subject("Linear", device)
    x = torch.complex(subject.input(), subject.input()).conj().imag
    assert x.is_neg()
    subject.module(torch.complex(subject.input(), subject.input()).imag)
    subject.check(x=x)


@pytest.mark.parametrize("kind", PRODUCT_KINDS)
def test_dtypes_must_agree_outside_torch_autocast(kind, device):
    with pytest.raises(ValueError, match=f"^{kind}: the input has dtype bfloat16, but weight has float32"):
        build(kind, device)(noise(SHAPE, 1, torch.bfloat16, device))


@pytest.mark.parametrize("kind", KINDS)
def test_parameters_on_the_meta_device_are_named(kind):
    with pytest.raises(ValueError, match=f"^{kind}: .*weight is on device meta.*reset_parameters"):
        construct(kind, device="meta")(noise(SHAPE, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("here", "there"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_devices_must_agree(kind, here, there):
    module = build(kind, here)
    module(noise(SHAPE, 1, device=here))
    with pytest.raises(ValueError, match=f"^{kind}: .*weight is on {here}.*the input is on {there}"):
        module(noise(SHAPE, 1, device=there))


@pytest.mark.parametrize(
    ("kind", "name"),
    [("LayerNormMLP", name) for name in ("layer_norm_weight", "layer_norm_bias", "fc1_weight", "fc1_bias", "fc2_bias")]
    + [
        ("LayerNorm", "bias"),
        ("MultiheadAttention", "qkv.key_weight"),
        ("TransformerLayer", "layernorm_mlp.fc2_weight"),
    ],
)
def test_a_parameter_of_the_wrong_shape_is_an_error(kind, name, device):
    module = build(kind, device, **{"bias": False} if kind in ATTENTION_KINDS else {})
    parameter = module.get_parameter(name)
    parameter.data = parameter.data[:-1]
    with pytest.raises(ValueError, match=f"^{kind}: .*(shape|rows)"):
        module(noise(SHAPE, 1, device=device))


TABLE = torch.ones(LENGTH, 1, 1, HEAD_SIZE)


@pytest.mark.parametrize("kind", ATTENTION_KINDS)
@pytest.mark.parametrize(
    ("angles", "message"),
    [
        (TABLE[1:], f"has {LENGTH - 1} positions"),
        (TABLE.repeat(1, 1, 1, 2), f"has {2 * HEAD_SIZE} channels"),
        (TABLE[..., 1:], f"has {HEAD_SIZE - 1} channels"),
        (TABLE.repeat(1, 2, 1, 1), "has shape"),
        (TABLE.long(), "has dtype int64"),
        (TABLE.clone().requires_grad_(), "requires a gradient"),
        ((TABLE, TABLE, TABLE), "has 3 entries"),
        ((TABLE, None), "NoneType"),
        ((None, TABLE), "NoneType"),
        ("rope", "type str"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_angles_are_named(kind, angles, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=f"^{kind}: .*rotary.*{message}"):
        construct(kind)(noise(SHAPE, 1), rotary_pos_emb=angles)


@pytest.mark.parametrize("kind", ATTENTION_KINDS)
def test_attention_layers_need_three_dimensions(kind):
    module = construct(kind)
    with pytest.raises(ValueError, match=rf"the input has shape \[{BATCH}, {HIDDEN}\]\. Pass three dimensions"):
        module(noise(SHAPE, 1)[0])


@pytest.mark.parametrize(
    ("main_grad", "message"),
    [
        (None, "no main_grad"),
        (torch.zeros(HIDDEN, FFN), rf"main_grad has shape \[{HIDDEN}, {FFN}\]"),
        (torch.zeros(FFN, HIDDEN, dtype=torch.float64), "main_grad has dtype float64"),
        (torch.zeros(1, HIDDEN).expand(FFN, HIDDEN), "main_grad is written"),
        (torch.zeros(FFN, HIDDEN, device="meta"), "main_grad is on device meta"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("delay", [False, True])
def test_a_bad_main_grad_is_named_and_a_delayed_gradient_is_not_lost(main_grad, message, delay):
    subject = Subject("Linear", "cpu", fuse_wgrad_accumulation=True, delay_wgrad_compute=delay)
    weight, x = subject.module.weight, subject.input()
    pay = subject.module.backward_dw if delay else lambda: step(subject.module, x)
    if delay:
        step(subject.module, x)
    weight.main_grad = main_grad
    with pytest.raises(ValueError, match=f"^Linear: .*{message}"):
        pay()
    weight.main_grad = torch.zeros_like(weight)
    pay()
    assert relative_error(weight.main_grad, subject.expect(x)[0]["weight"]) < 1e-5


def test_scaling_state_of_the_wrong_shape_is_named():
    module = build("LayerNormMLP", "cpu")
    step(module, noise(SHAPE, 1), DELAYED)
    state = module.fp8_meta["scaling_fwd"]
    state.scale = state.scale[:3]
    with pytest.raises(ValueError, match=r"scale has shape \[3\]"):
        step(module, noise(SHAPE, 1), DELAYED)
