"""Whole passes through PyTorch's modules, against the layers written out in float64."""

import torch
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
