"""Converts a Hugging Face language model, fine-tunes it under each recipe, and reports its perplexity beside BF16's.

    pip install transformers
    python examples/fine_tune.py --model HuggingFaceTB/SmolLM2-135M-Instruct --text book.txt

The text's end is held out. The default text is the Python language reference, which comes with Python.
"""

import argparse
import copy
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import narrowgauge.torch as ng
from narrowgauge.recipe import Recipe

RECIPES: dict[str, Recipe | None] = {
    "bf16": None,
    "delayed": ng.recipe.DelayedScaling(),
    "current": ng.recipe.Float8CurrentScaling(),
    "block": ng.recipe.Float8BlockScaling(),
    "mxfp8": ng.recipe.MXFP8BlockScaling(),
    "nvfp4": ng.recipe.NVFP4BlockScaling(),
}


def loss_on(model: Any, batch: torch.Tensor, recipe: Recipe | None) -> Any:
    """The weights stay in FP32. PyTorch's autocast computes in BF16, and ours quantizes the converted layers."""
    with torch.autocast(batch.device.type, torch.bfloat16), ng.autocast(enabled=recipe is not None, recipe=recipe):
        return model(batch, labels=batch, use_cache=False).loss


@torch.no_grad()
def perplexity(model: Any, batches: torch.Tensor, recipe: Recipe | None) -> float:
    model.eval()
    return math.exp(sum(loss_on(model, batch, recipe).item() for batch in batches) / len(batches))


def fine_tune(model: Any, batches: torch.Tensor, recipe: Recipe | None, learning_rate: float) -> None:
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    for batch in batches:
        optimizer.zero_grad()
        loss_on(model, batch, recipe).backward()
        optimizer.step()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--recipes", nargs="+", choices=list(RECIPES)[1:], default=list(RECIPES)[1:])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--held-out-batches", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=512, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    for name in ("steps", "held_out_batches", "batch_size", "length"):
        if getattr(options, name) < 1:
            parser.error(f"--{name.replace('_', '-')} is {getattr(options, name)}. Pass 1 or more.")
    return options


def read_batches(options: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """Those for training, from the text's start, and the held-out ones."""
    text = options.text.read_text("utf-8") if options.text else "\n".join(dict.fromkeys(topics.values()))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids)
    shape = options.batch_size, options.length
    training, held_out = options.steps * math.prod(shape), options.held_out_batches * math.prod(shape)
    if len(tokens) < training + held_out:
        raise SystemExit(f"The text has {len(tokens)} tokens, and {training + held_out} are needed. Lower --steps.")
    tokens = tokens.to(options.device)
    return tokens[:training].view(-1, *shape), tokens[-held_out:].view(-1, *shape)


def main() -> None:
    options = parse_options()
    training, held_out = read_batches(options)
    pretrained: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    # A model this small is below the break-even size, so min_size=0 shows accuracy and not speed.
    head = pretrained.get_output_embeddings()
    print(ng.convert(pretrained, min_size=0, skip=lambda name, module: module is head))

    print(f"\nPerplexity on {held_out.numel()} held-out tokens, and its change from BF16's")
    print(f"{'recipe':8}{'pretrained':>18}{'fine-tuned':>18}")
    results: dict[str, tuple[float, float]] = {}
    for name in ("bf16", *options.recipes):
        torch.manual_seed(0)
        model, recipe = copy.deepcopy(pretrained).to(options.device), RECIPES[name]
        if recipe is not None and recipe.delayed():
            loss_on(model, training[0], recipe).backward()  # Its scales come from earlier passes.
        before = perplexity(model, held_out, recipe)
        fine_tune(model, training, recipe, options.learning_rate)
        results[name] = before, perplexity(model, held_out, recipe)
        cells = (
            f"{ours:10.2f}{ours / bf16 - 1:+8.1%}" for ours, bf16 in zip(results[name], results["bf16"], strict=True)
        )
        print(f"{name:8}", *cells, sep="", flush=True)


if __name__ == "__main__":
    main()
