"""`CudaRNGStatesTracker`, against generators that are seeded alike, and the modules that draw from one."""

import copy
import functools

import pytest
import torch
from layer_harness import HEADS, HIDDEN, assert_same_bits, noise
from memory_harness import DELAYED, plainly, stack, train, transformer
from torch.utils import checkpoint as torch_checkpoint

import narrowgauge.torch as ng


@pytest.fixture
def tracker(device):
    tracker = ng.CudaRNGStatesTracker(device)
    tracker.add("model-parallel-rng", 11)
    tracker.add("experts", 12)
    return tracker


def seeded(seed, device):
    return torch.Generator(device).manual_seed(seed)


def draw(device, generator=None):
    return torch.rand(5, device=device, generator=generator)


def test_each_stream_goes_on_where_it_was(tracker, device):
    torch.manual_seed(3)
    default, first, second = (seeded(seed, device) for seed in (3, 11, 12))
    for _ in range(2):
        with tracker.fork():
            assert torch.equal(draw(device), draw(device, first))
            with tracker.fork("experts"):
                assert torch.equal(draw(device), draw(device, second))
        with pytest.raises(ZeroDivisionError), tracker.fork():
            raise ZeroDivisionError
        assert torch.equal(draw(device), draw(device, default))


def test_states_rewind_a_tracker_or_start_another(tracker, device):
    states, live = tracker.get_states(), dict(ng.distributed.get_all_rng_states())
    other = ng.CudaRNGStatesTracker(device)
    for target, given in ((tracker, states), (tracker, states), (other, {"experts": seeded(12, device)})):
        target.set_states(given)
        with target.fork("experts"):
            assert torch.equal(draw(device), draw(device, seeded(12, device)))
    assert tracker.states_["experts"] is live["experts"]


def test_misuse(tracker):
    with pytest.raises(ValueError, match="name is 'experts', which it has already"):
        tracker.add("experts", 1)
    with pytest.raises(ValueError, match="seed is 12, which another stream has"):
        tracker.add("other", 12)
    with pytest.raises(TypeError, match=r"states\['experts'\] is 1"):
        tracker.set_states({"experts": 1})
    tracker.reset()
    with pytest.raises(KeyError, match=r"name is 'experts', but its streams are \[\]"), tracker.fork("experts"):
        pass
    with pytest.raises(TypeError, match=r"^TransformerLayer: get_rng_state_tracker is .*Pass a function"):
        ng.TransformerLayer(HIDDEN, HIDDEN, HEADS, get_rng_state_tracker=tracker)
    with pytest.raises(TypeError, match=r"^Linear: rng_tracker_name is 1"):
        ng.Linear(4, 4, rng_tracker_name=1)


@pytest.mark.parametrize(
    ("kind", "sizes", "name"),
    [
        ("Linear", (8, 8), None),
        ("Linear", (8, 8), "experts"),
        ("GroupedLinear", (2, 8, 8), "experts"),
        ("LayerNormLinear", (8, 8), None),
        ("LayerNormMLP", (8, 8), None),
        ("MultiheadAttention", (8, 2), None),
        ("TransformerLayer", (8, 8, 2), None),
    ],
)
def test_weights_are_drawn_from_the_tracker(kind, sizes, name, tracker, device):
    torch.manual_seed(3)
    named = {"rng_tracker_name": name} if name else {}
    module = getattr(ng, kind)(*sizes, get_rng_state_tracker=lambda: tracker, device=device, **named)
    generator = seeded(12 if name else 11, device)
    for _ in range(2):
        for weight in (parameter for parameter in module.parameters() if parameter.ndim == 2):
            assert torch.equal(weight, torch.empty_like(weight).normal_(std=0.023, generator=generator))
        for child in module.modules():
            getattr(child, "reset_parameters", lambda: None)()
    assert torch.equal(draw(device), draw(device, seeded(3, device)))


def test_attention_dropout_is_drawn_from_the_tracker(tracker, device):
    heads = noise((16, 3, HEADS, 16), 1, torch.bfloat16, device)
    tracked = ng.DotProductAttention(HEADS, 16, attention_dropout=0.5, get_rng_state_tracker=lambda: tracker)
    torch.manual_seed(11)
    expected = [ng.DotProductAttention(HEADS, 16, attention_dropout=0.5)(heads, heads, heads) for _ in range(2)]
    assert all(torch.equal(tracked(heads, heads, heads), out) for out in expected)


class SharingTracker(ng.CudaRNGStatesTracker):
    """As Megatron's does for CUDA graphs, it hands out its generators and not copies."""

    def get_states(self):
        return dict(self.states_)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", [ng.CudaRNGStatesTracker, SharingTracker])
@pytest.mark.parametrize("knows_tracker", [False, True])
def test_recomputation_repeats_tracked_dropout_and_leaves_the_tracker(knows_tracker, kind, reentrant, device):
    tracker = kind(device)
    tracker.add("model-parallel-rng", 11)
    model = stack(transformer(device, get_rng_state_tracker=lambda: tracker))
    start = copy.deepcopy(ng.CudaRNGStatesTracker.get_states(tracker))

    def function(layers, x):
        x = plainly(layers, x)
        with tracker.fork():
            return torch.nn.functional.dropout(x, 0.5) if knows_tracker else x

    def checkpointed(layers, x):
        ours = functools.partial(ng.checkpoint, get_rng_state_tracker=lambda: tracker)
        checkpoint = ours if knows_tracker else torch_checkpoint.checkpoint
        return checkpoint(functools.partial(function, layers), x, use_reentrant=reentrant)

    results = []
    for run in (checkpointed, function):
        tracker.set_states(start)
        results.append(train(model, DELAYED, run, order="forwards first") | ng.CudaRNGStatesTracker.get_states(tracker))
    assert_same_bits(*results)
