"""Lightning's `TransformerEnginePrecision`, under Fabric and under the Trainer."""

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from lightning.fabric.plugins import TransformerEnginePrecision as FabricPrecision
from lightning.pytorch.plugins import TransformerEnginePrecision

from support import regression

pytestmark = pytest.mark.filterwarnings("ignore:fp8_autocast is deprecated")

RECIPE = {"fp8_format": "HYBRID", "amax_history_len": 8, "interval": 1}


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = regression.make_model(), []

    def training_step(self, batch, index):
        loss = F.mse_loss(self.model(batch[0]).float(), batch[1].float())
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return regression.make_optimizer(self.model)


def assert_trained_in_fp8(passes):
    assert passes.forward("Linear") == ["delayed"] * 2 * regression.STEPS
    assert passes.backward("Linear") == 2 * passes.backward("LayerNorm") == 2 * regression.STEPS


def test_the_trainer_converts_trains_and_saves(device, passes, tmp_path):
    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        plugins=[TransformerEnginePrecision(weights_dtype=torch.bfloat16, recipe=RECIPE)],
        max_epochs=1,
        default_root_dir=tmp_path,
        logger=False,
        enable_progress_bar=False,
    )
    module = Regression()
    trainer.fit(module, iter([regression.make_batch("cpu")] * regression.STEPS))
    regression.assert_follows_float64(module.losses)
    assert_trained_in_fp8(passes)
    assert module.model[0].weight.dtype == torch.bfloat16

    stored = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)["state_dict"]
    resumed = trainer.precision_plugin.convert_module(Regression())
    resumed.load_state_dict(stored)
    saved, loaded = (each.model[0].fp8_meta["scaling_fwd"].scale.cpu() for each in (module, resumed))
    assert torch.equal(loaded, saved)
    assert saved[0] > 1


def test_fabric_replaces_the_classes_while_a_model_is_built(device, passes):
    precision = FabricPrecision(weights_dtype=torch.bfloat16, recipe=RECIPE, replace_layers=True)
    fabric = lightning.Fabric(accelerator=device, devices=1, plugins=[precision])
    with fabric.init_module():
        model = regression.make_model()
    assert [type(model[i]) for i in (0, 1, 3)] == [te.Linear, te.LayerNorm, te.Linear]
    assert (model[0].weight.dtype, model[0].weight.device.type) == (torch.bfloat16, device)
    model.load_state_dict(regression.make_model().state_dict())
    model, optimizer = fabric.setup(model, regression.make_optimizer(model))
    losses = regression.train(model, optimizer, regression.make_batch(device), fabric.backward)
    regression.assert_follows_float64(losses)
    assert_trained_in_fp8(passes)
