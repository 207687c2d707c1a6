"""Loading Transformer Engine's `_extra_state`. Stand-ins for its classes make the pickles."""

import collections
import enum
import io
import pickle
import sys
import types

import pytest
import torch
from layer_harness import DELAYED, SHAPE, Subject, assert_same_bits, build, noise, scaling_states, step

import narrowgauge.torch as ng
from narrowgauge.recipe import DelayedScaling, Float8CurrentScaling, Format, QParams

MODULE = "transformer_engine.common.recipe"
TENSORS = {
    "scale_fwd": torch.tensor([400.0, 3000.0, 1.0]),
    "amax_history_fwd": torch.tensor([[0.0, 0, 0], [1, 2, 0], [3, 4, 0], [5, 6, 0]]),
    "scale_bwd": torch.tensor([50000.0, 1.0]),
    "amax_history_bwd": torch.tensor([[0.0, 0], [7, 0], [8, 0], [9, 0]]),
}


@pytest.fixture
def theirs(monkeypatch):
    """A module of classes that pickle under Transformer Engine's names."""
    for name in ("transformer_engine", "transformer_engine.common", MODULE):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    module._FormatHelper = collections.namedtuple("_FormatHelper", "max_fwd max_bwd", module=MODULE)
    module.Format = enum.Enum("Format", {"E4M3": module._FormatHelper(448, 448)}, module=MODULE)
    module._OverrideLinearPrecision = collections.namedtuple("_OverrideLinearPrecision", "a b c", module=MODULE)
    for name in ("DelayedScaling", "Float8CurrentScaling", "MXFP8BlockScaling", "QParams"):
        init = {"__init__": lambda self, **fields: vars(self).update(fields), "__module__": MODULE}
        setattr(module, name, type(name, (), init))
    return module


def as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def saved(state, **options):
    file = io.BytesIO()
    torch.save(state, file, **options)
    return file


ENCODINGS = {"2.x": lambda state: as_tensor(pickle.dumps(state)), "1.x": saved}


def load(module, extra_state):
    parameters = {name: parameter.data for name, parameter in module.named_parameters()}
    module.load_state_dict(parameters | {"_extra_state": extra_state})
    return module


class Calls:
    """Unpickles by calling `function`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_scales_are_loaded_and_used(encoding, theirs, device):
    recipe = theirs.DelayedScaling(
        margin=1,
        fp8_format=theirs.Format.E4M3,
        amax_history_len=4,
        interval=1,
        override_linear_precision=theirs._OverrideLinearPrecision(False, False, False),
    )
    state = {"recipe": recipe, "scale_inv_fwd": torch.ones(3), "extra_fp8_variables": {"num_gemms": 1}} | TENSORS
    subject = Subject("Linear", device)
    load(subject.module, ENCODINGS[encoding](state))

    assert_same_bits({name: subject.module.state_dict()[f"fp8_meta_{name}"].cpu() for name in TENSORS}, TENSORS)
    assert subject.module.fp8_meta["scaling_fwd"].scale.device.type == device
    assert subject.module.fp8_meta["recipe"] == DelayedScaling(1, Format.E4M3, 4)
    subject.check(DELAYED)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_recipe_alone(encoding, theirs):
    recipe = theirs.Float8CurrentScaling(fp8_quant_fwd_inp=theirs.QParams(amax_epsilon=0.5))
    module = load(build("Linear", "cpu"), ENCODINGS[encoding]({"recipe": recipe}))
    assert module.fp8_meta["recipe"] == Float8CurrentScaling(fp8_quant_fwd_inp=QParams(amax_epsilon=0.5))
    assert not scaling_states(module)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_format_that_was_pickled_by_name(encoding, theirs):
    """Early releases of Python 3.11 pickle an enum's member as `getattr(enum, name)`."""
    recipe = theirs.DelayedScaling(fp8_format=Calls(getattr, theirs.Format, "E4M3"))
    module = load(build("Linear", "cpu"), ENCODINGS[encoding]({"recipe": recipe}))
    assert module.fp8_meta["recipe"] == DelayedScaling(fp8_format=Format.E4M3)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("recipe", ["missing", "unsupported"])
def test_scales_load_without_a_usable_recipe(encoding, recipe, theirs):
    state = TENSORS if recipe == "missing" else TENSORS | {"recipe": theirs.MXFP8BlockScaling(margin=0)}
    module = load(build("Linear", "cpu"), ENCODINGS[encoding](state))
    assert torch.equal(module.fp8_meta["scaling_bwd"].scale, TENSORS["scale_bwd"])


def test_the_flags_follow_the_next_pass_after_loading(theirs):
    module, x = build("Linear", "cpu"), noise(SHAPE, 1)
    step(module, x, DELAYED)
    load(module, ENCODINGS["2.x"]({"recipe": theirs.DelayedScaling()}))
    step(module, x)
    assert not module.fp8


@pytest.mark.parametrize("kind", ["Linear", "LayerNorm", "RMSNorm"])
@pytest.mark.parametrize(
    "empty", [None, torch.empty(0, dtype=torch.uint8), as_tensor(pickle.dumps(None)), saved(None)], ids=type
)
def test_an_empty_entry_loads_strictly(kind, empty):
    module = load(build(kind, "cpu"), empty)
    assert_same_bits(module.state_dict(), build(kind, "cpu").state_dict())


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_state_of_another_kind_of_module_is_named(encoding):
    module = build("LayerNormMLP", "cpu")
    with pytest.raises(RuntimeError, match=r"LayerNormMLP.*scale_fwd.*\[3\].*needs \[6\]"):
        load(module, ENCODINGS[encoding](TENSORS))
    assert not scaling_states(module)


@pytest.mark.parametrize(
    "damaged",
    [
        as_tensor(pickle.dumps(TENSORS)[:-40]),
        as_tensor(b"text"),
        as_tensor(pickle.dumps(3)),
        io.BytesIO(b"text"),
        torch.ones(3),
        "text",
    ],
    ids=["truncated", "text", "number", "file", "floats", "string"],
)
def test_a_damaged_entry_is_named(damaged):
    with pytest.raises(RuntimeError, match=r"_extra_state cannot be read.*Remove that entry"):
        load(build("Linear", "cpu"), damaged)


calls = []


def record_call():
    calls.append(True)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("nested", [False, True])
def test_a_function_off_the_allow_list_is_refused_and_never_run(encoding, nested):
    payload = Calls(record_call)
    if nested:  # PyTorch's own `_load_from_bytes` would unpickle this without limits.
        inner = saved(payload, _use_new_zipfile_serialization=False).getvalue()
        payload = Calls(torch.storage._load_from_bytes, inner)
    with pytest.raises(RuntimeError, match="_extra_state cannot be read"):
        load(build("Linear", "cpu"), ENCODINGS[encoding]({"recipe": payload}))
    assert not calls


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_getattr_reaches_nothing_but_formats(encoding, theirs):
    for target, name in ((theirs.Format, "__class__"), (collections.OrderedDict, "E4M3")):
        with pytest.raises(RuntimeError, match="_extra_state cannot be read"):
            load(build("Linear", "cpu"), ENCODINGS[encoding]({"recipe": Calls(getattr, target, name)}))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_pickle_cannot_set_attributes_on_a_format(encoding, theirs):
    member = Calls(theirs.Format, theirs.Format.E4M3.value)
    member.call += ({"marked": True},)
    with pytest.raises(RuntimeError, match="_extra_state cannot be read"):
        load(build("Linear", "cpu"), ENCODINGS[encoding]({"recipe": member}))
    assert not hasattr(Format.E4M3, "marked")


def test_views_load_and_tensors_of_other_types_are_passed_over():
    views = {name: torch.stack([-tensor, tensor], -1)[..., 1] for name, tensor in TENSORS.items()}
    others = [torch.ones(size, dtype=dtype) for size in (0, 3) for dtype in (torch.uint8, torch.int64, torch.bfloat16)]
    module = load(build("Linear", "cpu"), ENCODINGS["2.x"](views | {"others": others}))
    assert_same_bits({name: module.state_dict()[f"fp8_meta_{name}"] for name in TENSORS}, TENSORS)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "a storage of 3 torch.float32 values has 11 bytes"),
        (lambda data: data[:-20] + bytes([2]) + data[-19:], "a storage of 2 torch.float32 values has 12 bytes"),
        (lambda data: data[:5] + bytes(1) + data[6:], "a tensor's storage is not in PyTorch's format"),
    ],
    ids=["values", "count", "magic number"],
)
def test_a_damaged_storage_is_named(damage, cause):
    function, (storage, *layout) = TENSORS["scale_fwd"].__reduce_ex__(4)
    read, (data,) = storage.__reduce__()
    scale = Calls(function, Calls(read, damage(data)), *layout)
    with pytest.raises(RuntimeError, match=f"_extra_state cannot be read: {cause}"):
        load(build("Linear", "cpu"), ENCODINGS["2.x"](TENSORS | {"scale_fwd": scale}))


def test_a_tensor_cannot_reach_past_its_storage():
    function, (storage, *_) = torch.ones(3).__reduce_ex__(4)
    oversized = Calls(function, storage, 0, (1000, 3), (3, 1), False, collections.OrderedDict())
    with pytest.raises(RuntimeError, match="_extra_state cannot be read"):
        load(build("Linear", "cpu"), ENCODINGS["2.x"](TENSORS | {"amax_history_fwd": oversized}))


@pytest.mark.parametrize("fp8_dpa", [False, True])
def test_attention_takes_its_scales_if_it_was_in_fp8(fp8_dpa, theirs):
    tensors = {name: tensor.repeat_interleave(3, -1) for name, tensor in TENSORS.items()}
    state = tensors | {"recipe": theirs.DelayedScaling(fp8_dpa=fp8_dpa)}
    module = load(ng.DotProductAttention(2, 16), ENCODINGS["2.x"](state))
    loaded = {key.removeprefix("fp8_meta_"): value.cpu() for key, value in module.state_dict().items()}
    assert_same_bits(loaded, tensors | {"version": torch.tensor(1)} if fp8_dpa else {})
