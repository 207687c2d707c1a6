"""accelerate's `mixed_precision="fp8"`."""

import pytest
import transformer_engine.pytorch as te
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import TERecipeKwargs
from transformer_engine.common.recipe import DelayedScaling, Format

from support import regression

pytestmark = pytest.mark.filterwarnings("ignore:fp8_autocast is deprecated")


@pytest.fixture(autouse=True)
def _forgotten():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def prepare(device, **options):
    accelerator = Accelerator(cpu=device == "cpu", mixed_precision="fp8", kwargs_handlers=[TERecipeKwargs(**options)])
    model = regression.make_model().to(device)
    return accelerator, *accelerator.prepare(model, regression.make_optimizer(model))


def test_it_trains_in_fp8_and_evaluates_without(device, passes):
    options = {"interval": 2, "override_linear_precision": (False, False, True)}
    accelerator, model, optimizer = prepare(device, fp8_format="E4M3", amax_history_len=8, **options)
    batch = regression.make_batch(device)
    regression.assert_follows_float64(regression.train(model, optimizer, batch, accelerator.backward))
    assert [type(model[i]) for i in (0, 1, 3)] == [te.Linear, te.LayerNorm, te.Linear]
    assert model[0].fp8_meta["recipe"] == DelayedScaling(0, Format.E4M3, 8)
    assert passes.forward("Linear") == ["delayed"] * 2 * regression.STEPS
    assert passes.backward("Linear") == 2 * passes.backward("LayerNorm") == 2 * regression.STEPS
    model.eval()(batch[0])
    assert passes.forward("Linear")[-2:] == [None, None]


def test_it_saves_and_resumes_with_the_scales(device, passes, tmp_path):
    accelerator, model, optimizer = prepare(device, amax_history_len=8)
    batch = regression.make_batch(device)
    regression.train(model, optimizer, batch, accelerator.backward)
    accelerator.save_state(tmp_path)
    expected = regression.train(model, optimizer, batch, accelerator.backward)
    accelerator, model, optimizer = prepare(device, amax_history_len=8)
    accelerator.load_state(tmp_path)
    assert regression.train(model, optimizer, batch, accelerator.backward) == expected
    assert set(passes.forward("Linear")) == {"delayed"}
