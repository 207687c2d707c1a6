"""What only large products get: activations and RoPE in their kernels, and weights' codes that are kept."""

import contextlib
import copy

import pytest
import torch
from layer_harness import (
    CLIPPING,
    CURRENT,
    DELAYED,
    RECIPES,
    Subject,
    assert_same_bits,
    assert_within,
    build,
    deterministic,
    noise,
    quantizing,
    scaling_states,
    step,
)
from memory_harness import saved_bytes
from ops_harness import counting_steps, planned_steps

import narrowgauge
from narrowgauge.recipe import Float8BlockScaling, MXFP8BlockScaling
from narrowgauge.torch import InferenceParams, debug, ops

BF16 = torch.bfloat16
RECIPES = RECIPES | {"block": Float8BlockScaling()}
ANY_SCALE = Float8BlockScaling(use_f32_scales=True)
# Fifteen tiles of rows, the last with a single warp's; an odd count of half tiles; and a sum that ends inside a stage.
ROWS, HIDDEN, FFN = 1801, 528, 1920 + 2048
STYLES = {
    "llama": {"normalization": "RMSNorm", "activation": "swiglu", "bias": False},
    "gpt": {"activation": "gelu"},
    "biased-gate": {"activation": "geglu"},
}


def mlp(style, dtype=BF16, **options):
    return build("LayerNormMLP", "cuda", dtype, hidden_size=HIDDEN, ffn_hidden_size=FFN, **STYLES[style] | options)


def rows(dtype=BF16):
    return noise((ROWS, HIDDEN), 1, dtype, "cuda")


@contextlib.contextmanager
def unfused():
    """Without room for the fused kernel's stages, cuBLASLt and the writers' own kernels run."""
    narrowgauge.limit_device(shared_memory=226 << 10)
    try:
        yield
    finally:
        narrowgauge.limit_device()


def settled(module, recipe, x):
    """A step's results and the scaling state after it, once delayed scaling has scales."""
    for _ in range(3 if recipe is DELAYED else 1):
        results = step(module, x, recipe)
    return results | {str(key): history for key, (_, history) in scaling_states(module).items()}


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
class TestFusedActivations:
    @pytest.mark.parametrize("recipe", [None, CLIPPING, CURRENT], ids=["plain", "clipping", "current"])
    def test_against_float64(self, recipe):
        subject = Subject("LayerNormMLP", "cuda", BF16, hidden_size=HIDDEN, ffn_hidden_size=FFN, **STYLES["llama"])
        subject.check_steps(recipe, rows())

    @pytest.mark.parametrize("recipe", RECIPES)
    @pytest.mark.parametrize(("style", "dtype"), [("llama", BF16), ("gpt", BF16), ("biased-gate", torch.float16)])
    def test_against_separate_kernels(self, style, dtype, recipe, monkeypatch):
        module, x, recipe = mlp(style, dtype), rows(dtype), RECIPES[recipe]
        twin = copy.deepcopy(module)
        actual = settled(module, recipe, x)
        fused_steps = planned_steps(module, x, recipe, monkeypatch)
        with unfused():
            expected = settled(twin, recipe, x)
            separate_steps = planned_steps(twin, x, recipe, monkeypatch)
        assert fused_steps[0] < separate_steps[0]
        if style == "llama":
            assert_same_bits(actual, expected)
        else:  # cuBLASLt may round before it adds a bias.
            assert_within(actual, expected, 4e-3 if recipe is None else 3e-2)

    @pytest.mark.parametrize("recipe", RECIPES)
    @pytest.mark.parametrize("style", ["llama", "gpt"])
    def test_recomputation_and_inference_keep_the_bits(self, style, recipe):
        module, x, recipe = mlp(style), rows(), RECIPES[recipe]
        assert_same_bits(settled(mlp(style, checkpoint=True), recipe, x), settled(module, recipe, x))
        twin = copy.deepcopy(module)
        with torch.no_grad(), quantizing(recipe):
            inferred = twin(x)
        assert torch.equal(inferred, step(module, x, recipe)["output 0"])

    @pytest.mark.parametrize("recipe", RECIPES)
    def test_fusible_operations_fuse_alike(self, recipe, monkeypatch):
        module, x, recipe = mlp("llama"), rows(), RECIPES[recipe]
        model = ops.Sequential(
            ops.RMSNorm(HIDDEN, device="meta"),
            ops.BasicLinear(HIDDEN, 2 * FFN, device="meta"),
            ops.SwiGLU(),
            ops.BasicLinear(FFN, HIDDEN, device="meta"),
        )
        model[0].weight, model[1].weight, model[3].weight = (
            module.layer_norm_weight,
            module.fc1_weight,
            module.fc2_weight,
        )
        assert planned_steps(model, x, recipe, monkeypatch) == planned_steps(module, x, recipe, monkeypatch)
        assert_same_bits(step(module, x, recipe, through=model), step(module, x, recipe))

    def test_a_writer_that_cannot_be_fused_follows_the_product(self):
        recipe = Float8BlockScaling(grad_block_scaling_dim=2, x_block_scaling_dim=1, w_block_scaling_dim=1)
        for other in (recipe, MXFP8BlockScaling()):
            actual = step(mlp("llama"), rows(), other)
            with unfused():
                assert_same_bits(actual, step(mlp("llama"), rows(), other))


def angles(channels, seed=2):
    """Partners differ too, which those of RotaryPositionEmbedding do not."""
    return 40 * noise((75, 1, 1, channels), seed, device="cuda")


def offsets(lengths):
    return torch.tensor([0, *lengths], device="cuda").cumsum(0).int()


# Either way there are seven and a half tiles of heads, which mix their kinds. Most blocks take two tiles.
SIZE_64 = {"kv_channels": 64, "num_attention_heads": 20, "num_gqa_groups": 5}
SIZE_128 = {"kv_channels": 128, "num_attention_heads": 9, "num_gqa_groups": 3}
GROUPED, INTERLEAVED = {"fuse_qkv_params": True}, {"rotary_pos_interleaved": True}
SEQUENCES, LENGTH = 49, 73
ROTATIONS = {
    "grouped": (SIZE_128 | GROUPED | {"qkv_format": "bshd"}, lambda: {"rotary_pos_emb": angles(128)}),
    "sorted": (SIZE_64, lambda: {"rotary_pos_emb": angles(64)}),
    "two tables": (SIZE_64 | GROUPED, lambda: {"rotary_pos_emb": (angles(64), angles(64, 3))}),
    "some channels": (SIZE_128, lambda: {"rotary_pos_emb": angles(48)}),
    "some interleaved": (SIZE_64 | INTERLEAVED, lambda: {"rotary_pos_emb": angles(40)}),
    "an odd count of heads": (
        SIZE_64 | {"num_attention_heads": 29, "num_gqa_groups": 1},
        lambda: {"rotary_pos_emb": angles(64)},
    ),
    "no angles": (SIZE_64 | GROUPED, dict),
    "packed with gaps": (
        SIZE_128 | INTERLEAVED | {"qkv_format": "thd", "attn_mask_type": "padding_causal"},
        lambda: {
            "rotary_pos_emb": angles(128),
            "cu_seqlens_q": offsets(LENGTH - i for i in range(SEQUENCES)),
            "cu_seqlens_q_padded": offsets([LENGTH] * SEQUENCES),
        },
    ),
    "queries alone": (
        {"kv_channels": 64, "num_attention_heads": 30, "attention_type": "cross", "attn_mask_type": "no_mask"},
        lambda: {"rotary_pos_emb": angles(64), "encoder_output": noise((5, SEQUENCES, HIDDEN), 4, BF16, "cuda")},
    ),
}


def attention(options, dtype=BF16):
    subject = Subject("MultiheadAttention", "cuda", dtype, **{"hidden_size": HIDDEN, "bias": False} | options)
    tokens = {"sbhd": (LENGTH, SEQUENCES), "bshd": (SEQUENCES, LENGTH), "thd": (LENGTH * SEQUENCES,)}
    return subject, subject.input((*tokens[options.get("qkv_format", "sbhd")], HIDDEN))


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
class TestFusedRope:
    @pytest.mark.parametrize("case", ROTATIONS)
    def test_against_float64(self, case):
        options, keywords = ROTATIONS[case]
        subject, x = attention(options)
        subject.check(None, x, **keywords())

    def test_float16_with_a_bias(self):
        subject, x = attention(SIZE_128 | GROUPED | {"bias": True}, torch.float16)
        subject.check(None, x, rotary_pos_emb=angles(128))

    def compare(self, options, keywords, recipe, monkeypatch):
        """Returns how many kernels the forward pass saves."""
        subject, x = attention(options)

        def run():
            module = copy.deepcopy(subject.module)
            with deterministic():
                return step(module, x, recipe, **keywords), planned_steps(module, x, recipe, monkeypatch, **keywords)[0]

        actual, fused_steps = run()
        with unfused():
            expected, separate_steps = run()
        assert_same_bits(actual, expected)
        return separate_steps - fused_steps

    @pytest.mark.parametrize("recipe", ["plain", "delayed", "block"])
    @pytest.mark.parametrize("case", ROTATIONS)
    def test_against_separate_kernels(self, case, recipe, monkeypatch):
        options, keywords = ROTATIONS[case]
        staged = recipe == "block"  # With blocks, cuBLASLt takes only rows in eights, and a copy follows it.
        assert self.compare(options, keywords(), RECIPES[recipe], monkeypatch) == 1 + staged

    def test_partners_that_are_not_whole_runs_apart_get_a_kernel_of_their_own(self, monkeypatch):
        assert self.compare(SIZE_64, {"rotary_pos_emb": angles(40)}, CURRENT, monkeypatch) == 0

    def test_a_table_that_queries_and_keys_share_is_widened_once(self, monkeypatch):
        subject, x = attention(SIZE_64)
        wide, narrow = (
            planned_steps(subject.module, x, None, monkeypatch, rotary_pos_emb=angles(64).to(dtype))[0]
            for dtype in (torch.float32, BF16)
        )
        assert narrow == wide + 1

    def test_an_inspector_sees_the_product_before_it_is_rotated(self):
        subject, x = attention(SIZE_64 | GROUPED | {"name": "heads"})
        with deterministic():
            expected = step(subject.module, x, rotary_pos_emb=angles(64))
            with debug.inspect(tensors=("output",)) as inspector:
                assert_same_bits(step(subject.module, x, rotary_pos_emb=angles(64)), expected)
        product = x.double() @ subject.module.qkv.weight.double().T
        found = inspector.report().values(subject.module.qkv.name, "output")
        assert found.l1_norm == pytest.approx(product.abs().sum().item(), rel=1e-4)

    @torch.no_grad()
    def test_positions_go_on_from_a_cache(self, monkeypatch):
        subject, x = attention(SIZE_64 | {"layer_number": 1})
        table = torch.cat([angles(64), angles(64, 3)])

        def second_prompt():
            cache = InferenceParams(SEQUENCES, len(table), 5, 64, BF16, device="cuda")
            for prompt in (x, -x):
                cache.pre_step({i: LENGTH - i % 3 for i in range(SEQUENCES)})
                with counting_steps(monkeypatch) as steps:
                    out = subject.module(prompt, rotary_pos_emb=table, inference_params=cache)
            return out[: LENGTH - 2], sum(steps)

        actual, fused_steps = second_prompt()
        with unfused():
            expected, separate_steps = second_prompt()
        assert torch.equal(actual, expected)
        assert fused_steps == separate_steps - 1


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [*RECIPES.values(), ANY_SCALE], ids=[*RECIPES, "any-scale"])
@pytest.mark.parametrize(("kind", "tokens"), [("Linear", 2035), ("LayerNormLinear", 4083)])
def test_both_gradients_of_a_product_that_fills_the_gpu(kind, tokens, recipe):
    """On Hopper the second starts beside the first. With many tokens it is the input's, which a norm keeps in the
    workspace. Each size ends inside a tile."""
    subject = Subject(kind, "cuda", BF16, in_features=2040, out_features=2040)
    subject.check_steps(recipe, subject.input((tokens, 2040)))


@pytest.mark.parametrize(("tokens", "keeps"), [(1024, True), (1023, False)])
def test_a_weights_codes_are_kept_if_they_are_at_most_twice_the_inputs(tokens, keeps, device):
    in_features, out_features = 528, 2048
    subject = Subject("Linear", device, BF16, in_features=in_features, out_features=out_features)
    x = subject.input((tokens, in_features))
    subject.check(CURRENT, x)
    with saved_bytes(x) as sizes, quantizing(CURRENT):
        subject.module(x.requires_grad_())
    assert sum(sizes.values()) // 4096 == (1024 + keeps * out_features) * in_features // 4096


@pytest.mark.parametrize("tokens", [8, 512])
def test_a_write_to_the_weight_is_noticed_whether_its_codes_are_kept_or_not(tokens, device):
    module = build("Linear", device, BF16, in_features=512, out_features=1024)
    with quantizing(CURRENT):
        out = module(noise((tokens, 512), 1, BF16, device).requires_grad_())
    with torch.no_grad():
        module.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
