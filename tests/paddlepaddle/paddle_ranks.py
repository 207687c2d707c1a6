"""Two ranks, at the endpoints that are the arguments. Each compares its shard of a layer with the whole one.

They print the name of each check that has passed.
"""

import os
import sys

# The front end must work where no other framework is installed.
sys.modules.update(torch=None, jax=None)

# ruff: noqa: E402
import numpy as np
import paddle
import pytest
from paddle import distributed
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddle.distributed.fleet.utils.sequence_parallel_utils import register_sequence_parallel_allreduce_hooks
from paddle_harness import DELAYED, RECIPES, array, assert_same, leaf, quantizing, random, randomize

import narrowgauge.paddle as ng
from narrowgauge import recipe
from support import manual

CHILD = os.fork()  # Only now, so that one import serves both.
RANK = 0 if CHILD else 1
os.environ.update(
    PADDLE_DISTRI_BACKEND="gloo",
    PADDLE_TRAINERS_NUM="2",
    PADDLE_TRAINER_ID=str(RANK),
    PADDLE_MASTER=sys.argv[1],
    PADDLE_TRAINER_ENDPOINTS=",".join(sys.argv[1:]),
    PADDLE_CURRENT_ENDPOINT=sys.argv[1 + RANK],
)
GROUP = distributed.init_parallel_env()
X = random(4, 6, 16)
PLAIN = {"hidden_dropout": 0.0, "attention_dropout": 0.0}


def of_all_ranks(values):
    parts = []
    distributed.all_gather(parts, paddle.to_tensor(values))
    return [part.numpy() for part in parts]


def own(values, axis=0, sections=(1,)):
    """This rank's half of each section, such as queries, keys and values."""
    edges = np.cumsum(sections)[:-1] * values.shape[axis] // sum(sections)
    return np.concatenate([np.split(part, 2, axis)[RANK] for part in np.split(values, edges, axis)], axis)


def shard_of(name, values, parameter):
    if not parameter.is_distributed:
        return values
    sections = (2, 1, 1) if "qkv." in name else (1, 1) if "key_value." in name or "fc1_" in name else (1,)
    return own(values, parameter.split_axis, sections)


def compare(whole, sharded, x=X, chosen=None, own_input=np.asarray, own_output=np.asarray, call=None, tolerance=1e-5):
    call = call or (lambda layer, x: layer(x))
    parameters = dict(randomize(whole).named_parameters())
    for name, parameter in sharded.named_parameters():
        parameter.set_value(shard_of(name, array(parameters[name]), parameter))
    for _ in range(2):
        whole.clear_gradients(set_to_zero=False)
        sharded.clear_gradients(set_to_zero=False)
        whole_x, own_x = leaf(x), leaf(own_input(x))
        with quantizing(chosen):
            y, own_y = call(whole, whole_x), call(sharded, own_x)
        upstream = random(*y.shape, seed=7)
        paddle.autograd.backward([y, own_y], [paddle.to_tensor(upstream), paddle.to_tensor(own_output(upstream))])
        found = {"y": array(own_y), "x": array(own_x.grad)}
        expected = {"y": own_output(array(y)), "x": own_input(array(whole_x.grad))}
        for name, parameter in sharded.named_parameters():
            found[name] = array(parameter.grad)
            if getattr(parameter, "sequence_parallel", False):
                found[name] = sum(of_all_ranks(found[name]))
            expected[name] = shard_of(name, array(parameters[name].grad), parameter)
        assert_same(found, expected, tolerance)


def columns(values):
    return own(values, -1)


def generators_must_be_registered():
    with pytest.raises(ValueError, match=r"Linear: .*add\('model_parallel_rng', seed\)"):
        ng.Linear(16, 8, parallel_mode="row", tp_group=GROUP)
    for name, seed in (("model_parallel_rng", 10 + RANK), ("local_seed", 20 + RANK), ("global_seed", 30)):
        get_rng_state_tracker().add(name, seed)
    paddle.seed(0)
    assert not np.array_equal(*of_all_ranks(array(ng.Linear(16, 8, parallel_mode="row", tp_group=GROUP).weight)))


def linear():
    for backend in ("transformer_engine", "paddle"):
        options = {"tp_group": GROUP, "backend": backend}
        whole = ng.Linear(16, 8, backend=backend)
        compare(whole, ng.Linear(16, 8, parallel_mode="column", **options), own_output=columns)
        compare(whole, ng.Linear(16, 8, parallel_mode="column", gather_output=True, **options))
        compare(whole, ng.Linear(16, 8, parallel_mode="row", **options), own_input=columns)
        options["sequence_parallel"] = True
        compare(whole, ng.Linear(16, 8, parallel_mode="column", **options), own_input=own, own_output=columns)
        compare(whole, ng.Linear(16, 8, parallel_mode="row", **options), own_input=columns, own_output=own)


def bias_is_added_once():
    layer = ng.Linear(16, 8, parallel_mode="row", tp_group=GROUP, params_dtype="bfloat16")
    layer.bias.set_value(paddle.ones([8]).astype("bfloat16"))
    assert (array(layer(leaf(np.zeros((3, 8), np.float32), "bfloat16"))) == 1).all()


def transformer_layers():
    tables = ng.RotaryPositionEmbedding(4, 6)(6)
    for sequence_parallel in (False, True):
        part = own if sequence_parallel else np.asarray
        for options, x, chosen, arguments in (
            ({"normalization": "RMSNorm"}, X, None, {}),
            ({"max_sequence_length": 6, "output_layernorm": True}, X[:3].reshape(18, 16), None, {}),
            ({"layer_type": "decoder", "apply_residual_connection_post_layernorm": True}, X, None, {}),
            ({"layer_type": "decoder"}, X, None, {"recompute_core_attention": True}),
            ({}, X, DELAYED, {}),
        ):

            def call(layer, x, arguments=arguments):
                encoded = 2 * x if layer.layer_type == "decoder" else None
                return ng.recompute(layer, x, None, encoded, rotary_pos_emb=tables, **arguments)

            options = PLAIN | options | {"num_gqa_groups": 2, "activation": "swiglu"}
            parallel = {"set_parallel_mode": True, "sequence_parallel": sequence_parallel, "tp_group": GROUP}
            whole, sharded = (
                ng.TransformerLayer(16, 24, 4, **options),
                ng.TransformerLayer(16, 24, 4, **options, **parallel),
            )
            compare(whole, sharded, x, chosen, part, part, call, 1e-4)


def amax_is_reduced():
    """Each rank's input has another amax, and so has its gradient."""
    alone = [distributed.new_group([rank]) for rank in range(2)][RANK]
    unreduced = recipe.DelayedScaling(reduce_amax=False)
    for chosen, group, amax in (
        (DELAYED, None, 2),
        (DELAYED, GROUP, 2),
        (DELAYED, alone, 1 + RANK),
        (unreduced, None, 1 + RANK),
    ):
        layer = ng.Linear(16, 8)
        with quantizing(chosen, fp8_group=group):
            y = layer(leaf(np.full((3, 16), 1 + RANK, np.float32)))
        y.backward(paddle.full([3, 8], 1.0 + RANK))
        assert layer.fp8_meta["scaling_fwd"].scale[0].item() == 448 / amax
        assert layer.fp8_meta["scaling_bwd"].scale[0].item() == 57344 / amax


def ranks_agree_under_dropout_and_block_scales():
    layer = ng.TransformerLayer(16, 24, 4, set_parallel_mode=True, tp_group=GROUP)
    paddle.seed(RANK)
    with quantizing(RECIPES["mxfp8"]):
        first, second = array(layer(leaf(X))), array(layer(leaf(X)))
    assert np.array_equal(*of_all_ranks(first))
    assert not np.array_equal(first, second)


def misuse_is_named():
    for misuse, message in (
        (
            lambda: ng.LayerNormMLP(16, 7, set_parallel_mode=True, tp_group=GROUP),
            "ffn_hidden_size is 7. Pass a multiple",
        ),
        (
            lambda: ng.TransformerLayer(16, 8, 4, 1, set_parallel_mode=True, tp_group=GROUP),
            "Layer: num_gqa_groups is 1",
        ),
        (lambda: ng.LayerNormLinear(16, 8, parallel_mode="row", tp_group=GROUP), "a norm needs all"),
        (lambda: ng.Linear(16, 8, parallel_mode="row"), "tp_group is None, and fleet has set up none"),
        (lambda: ng.Linear(16, 8, tp_group=GROUP), "nothing is sharded. Pass parallel_mode"),
        (lambda: ng.Linear(32, 8, None, None, "row", True, GROUP)(leaf(X[:3])), "first axis is 3. Pass a multiple"),
    ):
        with pytest.raises(ValueError, match=message):
            misuse()


def fleet_supplies_the_group_and_sums_the_gradients():
    get_rng_state_tracker().reset()
    assert manual.run("docs/paddle.md", "fleet")["y"].shape == [128, 256]  # This sets fleet up.
    layer = ng.Linear(16, 8, parallel_mode="row", sequence_parallel=True)
    register_sequence_parallel_allreduce_hooks(layer, 1, False)
    layer(leaf(columns(X))).sum().backward()
    assert layer.weight.shape == [8, 8]
    assert (array(layer.bias.grad) == 4 * 6).all()


for check in (
    generators_must_be_registered,
    linear,
    bias_is_added_once,
    transformer_layers,
    amax_is_reduced,
    ranks_agree_under_dropout_and_block_scales,
    misuse_is_named,
    fleet_supplies_the_group_and_sums_the_gradients,
):
    check()
    print(f"passed {check.__name__}", flush=True)  # In one write, since the ranks share the file.
distributed.barrier()
if CHILD:
    assert os.waitpid(CHILD, 0)[1] == 0
