"""A model that `narrowgauge train` saved."""

from pathlib import Path

import narrowgauge.torch as ng
from narrowgauge.cli.generate.model import LanguageModel, Precision
from narrowgauge.cli.train import checkpoint
from narrowgauge.cli.train.model import ByteModel
from narrowgauge.torch.hyena_mixer import HyenaMixer


def load(path: Path, precision: Precision) -> LanguageModel:
    saved = checkpoint.load(path, prefix="model.")
    settings = saved.settings
    with precision.building_layers():
        model = ByteModel(settings, precision.device)
    with checkpoint.restoring(path):
        model.load_state_dict(saved.tensors if precision.is_delayed else ng.plain_state_dict(saved.tensors))
    for name, module in model.named_modules():
        # Filters stay in FP32, as in training: a long one's poles are too close to 1 for 16 bits.
        # So do routers.
        if not (isinstance(module, HyenaMixer) or name.endswith(".router") or any(module.children())):
            module.to(precision.dtype)
    rope = ng.RotaryPositionEmbedding(settings.hidden // settings.heads) if settings.has_attention else None
    # Attention has never seen a distance beyond the context, so past that it slides.
    return LanguageModel(
        precision, model.embedding.weight.detach(), list(model.layers), model.norm, model.head, rope, settings.context
    )
