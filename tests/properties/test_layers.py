"""Whole passes through PyTorch's modules, against the layers written out in float64."""

import torch
from hyena_harness import KINDS, Hyena
from layer_harness import ATTENTION_KINDS, HIDDEN, RECIPES, Subject

from support.cases import for_all


@for_all
def test_linear(case):
    features = case.size(140)
    subject = Subject("Linear", case.device, case.dtype(), in_features=features, out_features=case.size(140))
    x = subject.input((*case.leading(), features), case.seed)
    subject.check_steps(case.pick(RECIPES.values()), x, through=case.scattered(subject.module))


@for_all
def test_mlp(case):
    sizes = {"hidden_size": case.size(70, 8), "ffn_hidden_size": case.size(70, 8)}
    options = {"activation": case.pick(["gelu", "swiglu"]), "normalization": case.pick(["LayerNorm", "RMSNorm"])}
    subject = Subject("LayerNormMLP", case.device, case.dtype(), **sizes, **options)
    x = subject.input((*case.leading(), sizes["hidden_size"]), case.seed)
    subject.check(None, x, through=case.scattered(subject.module))


@for_all
def test_attention_layers(case):
    subject = Subject(case.pick(ATTENTION_KINDS), case.device, torch.float32, fuse_qkv_params=True)
    x = subject.input((case.size(40), case.size(3), HIDDEN), case.seed)
    subject.check(None, x, through=case.scattered(subject.module))


@for_all
def test_hyena_layer(case):
    """In FP32: a filter may be one number, whose gradient can cancel to below the rounding of a narrower type."""
    kind, hidden = case.pick(KINDS), case.size(40, 4)
    groups = case.pick(count for count in range(1, hidden + 1) if hidden % count == 0)
    taps = case.size({"short": 12, "medium": 140, "long": 17}[kind], 1)
    subject = Hyena(kind, case.device, torch.float32, hidden_size=hidden, num_groups=groups, filter_size=taps)
    x = subject.input((case.size(3), case.size(140), hidden), case.seed)
    subject.check(None, x, through=case.scattered(subject.module))
