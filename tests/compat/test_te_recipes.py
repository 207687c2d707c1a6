"""`transformer_engine.common.recipe`."""

import dataclasses
import inspect
import io
import pickle

import pytest
import transformer_engine
from transformer_engine.common import recipe
from transformer_engine.common.recipe import DelayedScaling, Format, MMParams, QParams

import narrowgauge.recipe

PRODUCTS = "fp8_gemm_fprop fp8_gemm_dgrad fp8_gemm_wgrad"
POSITIONS = {
    "DelayedScaling": "margin fp8_format amax_history_len amax_compute_algo scaling_factor_compute_algo reduce_amax",
    "Float8CurrentScaling": f"use_power_2_scales fp8_format {PRODUCTS}",
    "MXFP8BlockScaling": "margin fp8_format",
    "Float8BlockScaling": "use_f32_scales fp8_format x_block_scaling_dim w_block_scaling_dim grad_block_scaling_dim "
    + PRODUCTS,
    "NVFP4BlockScaling": "disable_rht disable_stochastic_rounding disable_2d_quantization fp4_format fp8_format",
    "CustomRecipe": "qfactory",
}
STOCK = [name for name in POSITIONS if name != "CustomRecipe"]


class AllowListed(pickle.Unpickler):
    """As Megatron's."""

    def find_class(self, module, name):
        assert module == "transformer_engine.common.recipe"
        assert name in (*POSITIONS, "Format", "_FormatHelper", "MMParams", "QParams")
        return super().find_class(module, name)


def test_a_bare_import_exposes_the_recipes():
    assert transformer_engine.common.recipe is recipe


@pytest.mark.parametrize("name", POSITIONS)
def test_positional_order(name):
    parameters = inspect.signature(getattr(recipe, name)).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert positional == [*POSITIONS[name].split(), "fp8_dpa", "fp8_mha"]


@pytest.mark.parametrize("name", STOCK)
def test_unknown_keywords_are_dropped(name):
    kind = getattr(recipe, name)
    made = kind(fp8_dpa=True, interval=1, override_linear_precision=(False, False, True), params_dtype=None, device=0)
    assert made == kind(fp8_dpa=True) != kind()
    assert isinstance(made, recipe.Recipe)
    assert not hasattr(made, "interval")


def test_known_keywords_are_still_checked():
    with pytest.raises(ValueError, match="DelayedScaling: amax_history_len is 0"):
        DelayedScaling(amax_history_len=0, interval=1)
    with pytest.raises(ValueError, match=r"fp8_format is .*E5M2"):
        DelayedScaling(fp8_format=Format.E5M2)


@pytest.mark.parametrize("name", STOCK)
def test_pickles_name_only_transformer_engines_classes(name):
    made = getattr(recipe, name)(fp8_format=narrowgauge.recipe.Format.E4M3)
    loaded = AllowListed(io.BytesIO(pickle.dumps(made))).load()
    assert (loaded, hash(loaded)) == (made, hash(made))
    assert loaded.fp8_format is made.fp8_format is Format.E4M3


def test_formats_mean_what_they_say():
    assert {each.name: tuple(each.value) for each in Format} == {
        "E2M1": (6, 6),
        "E4M3": (448, 448),
        "E5M2": (57344, 57344),
        "HYBRID": (448, 57344),
    }
    for name in ("E4M3", "HYBRID"):
        ours = narrowgauge.recipe.DelayedScaling(0, narrowgauge.recipe.Format[name])
        assert DelayedScaling(0, Format[name])._spec() == ours._spec()


def test_parts_are_compared_by_value():
    current = recipe.Float8CurrentScaling(True)
    assert current.fp8_gemm_fprop == MMParams(use_split_accumulator=False) != current.fp8_gemm_dgrad
    assert current.fp8_quant_fwd_inp == QParams(power_2_scale=True) != QParams()


def test_setting_a_field_gives_the_remedy():
    made = DelayedScaling()
    with pytest.raises(AttributeError, match=r"dataclasses.replace\(recipe, fp8_dpa=True\)"):
        made.fp8_dpa = True
    assert dataclasses.replace(made, fp8_dpa=True) == DelayedScaling(fp8_dpa=True)


@pytest.mark.parametrize(
    ("variable", "name", "option"),
    [
        ("FP8_CURRENT_SCALING_POWER_2_SCALES", "Float8CurrentScaling", "use_power_2_scales"),
        ("FP8_BLOCK_SCALING_FP32_SCALES", "Float8BlockScaling", "use_f32_scales"),
        ("NVFP4_DISABLE_RHT", "NVFP4BlockScaling", "disable_rht"),
        ("NVFP4_DISABLE_STOCHASTIC_ROUNDING", "NVFP4BlockScaling", "disable_stochastic_rounding"),
        ("NVFP4_DISABLE_2D_QUANTIZATION", "NVFP4BlockScaling", "disable_2d_quantization"),
    ],
)
def test_a_variable_sets_a_default(variable, name, option, monkeypatch):
    kind, ours = getattr(recipe, name), getattr(narrowgauge.recipe, name)
    monkeypatch.setenv(f"NVTE_{variable}", "1")
    assert kind()._spec() == ours(**{option: True})._spec() != ours()._spec()
    assert kind(**{option: False})._spec() == ours()._spec()
    assert next(iter(vars(kind(False)).values())) is False
    monkeypatch.setenv(f"NVTE_{variable}", "yes")
    with pytest.raises(ValueError, match=f"NVTE_{variable} is 'yes'. Set it to an integer"):
        kind()
