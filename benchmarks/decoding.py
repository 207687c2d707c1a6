"""Times the loop of `narrowgauge generate` on one sequence, for a model of Llama's shape with random weights."""

import argparse
import statistics
import time
from itertools import pairwise

import torch

import narrowgauge.torch as ng
from narrowgauge.cli.generate import loop
from narrowgauge.cli.generate.model import LanguageModel, Precision
from narrowgauge.cli.recipes import RECIPES

# Layers, hidden size and feed-forward size. Both have 32 query heads and 8 key heads.
SHAPES = {"1b": (16, 2048, 8192), "8b": (32, 4096, 14336)}
VOCABULARY = 128256


def random_model(shape: str, precision: Precision) -> LanguageModel:
    count, hidden, ffn = SHAPES[shape]
    device, dtype, _ = precision
    with precision.building_layers():
        layers = [
            ng.TransformerLayer(
                hidden,
                ffn,
                32,
                num_gqa_groups=8,
                layer_number=number + 1,
                bias=False,
                activation="swiglu",
                normalization="RMSNorm",
                fuse_qkv_params=True,
                qkv_weight_interleaved=False,
                attn_input_format="bshd",
                params_dtype=dtype,
                device=device,
            )
            for number in range(count)
        ]
    norm = ng.RMSNorm(hidden, device=device, dtype=dtype)
    head = ng.Linear(hidden, VOCABULARY, bias=False, params_dtype=dtype, device=device)
    embedding = head.get_parameter("weight").detach()
    return LanguageModel(precision, embedding, layers, norm, head, ng.RotaryPositionEmbedding(hidden // 32))


def seconds_a_token(model: LanguageModel, prompt: int, tokens: int) -> float:
    made = loop.continuation(model, torch.randint(VOCABULARY, (prompt,)).tolist(), tokens, torch.argmax)
    return statistics.median(end - start for start, end in pairwise(time.perf_counter() for _ in made))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["bf16", "delayed", "current", "block"])
    parser.add_argument("--prompt", type=int, default=1024, help="its tokens (default: 1024)")
    parser.add_argument("--tokens", type=int, default=48, help="new ones (default: 48)")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, after a prompt of {options.prompt} tokens")
    for shape in options.shapes:
        for recipe in options.recipes:
            model = random_model(shape, Precision(torch.device("cuda"), torch.bfloat16, RECIPES[recipe].value))
            seconds = seconds_a_token(model, options.prompt, options.tokens)
            print(f"{shape:3} {recipe:8} {seconds * 1e3:6.2f} ms a token, {1 / seconds:5.0f} a second", flush=True)
            del model


if __name__ == "__main__":
    main()
