"""Scores a whole genome as one sequence, in memory that does not grow with its length.

    narrowgauge train --model hyena --no-attention --out runs/hyena
    python examples/stream_genome.py runs/hyena

Each Hyena layer hands its state from one chunk to the next, so every base is predicted from all that precede it.
"""

import argparse
import itertools
import json
import math
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch

import narrowgauge.torch as ng
from narrowgauge import data

KINDS = "short", "medium", "long"
VOCABULARY = 256


class Model(torch.nn.Module):
    """The model that `narrowgauge train --model hyena --no-attention` saves."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        hidden, ffn = settings["hidden"], settings["ffn"]
        kinds: Any = itertools.islice(itertools.cycle(KINDS), settings["layers"])
        self.embedding = torch.nn.Embedding(VOCABULARY, hidden)
        self.layers = torch.nn.ModuleList(ng.HyenaLayer(hidden, ffn, kind, activation="swiglu") for kind in kinds)
        self.norm = ng.RMSNorm(hidden)
        self.head = ng.Linear(hidden, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor, states: list[Any]) -> Any:
        """The logits for a chunk. It replaces each layer's entry of `states`, which is None at the start."""
        hidden = self.embedding(tokens)
        for index, layer in enumerate(self.layers):
            hidden, states[index] = layer(hidden, initial_state=states[index], return_state=True)
        return self.head(self.norm(hidden))


def load(run: Path, device: torch.device) -> Model:
    with safetensors.safe_open(run / "checkpoint.safetensors", framework="pt") as file:
        if (version := file.metadata()["format_version"]) != "4":
            sys.exit(f"{run} has a checkpoint of version {version}, and this example reads version 4.")
        settings = json.loads(file.metadata()["settings"])
        tensors = file.get_tensors()
    weights = {key.removeprefix("model."): tensor for key, tensor in tensors.items() if key.startswith("model.")}
    if any("self_attention" in key for key in weights):
        sys.exit(f"{run} has attention layers, which keep every token. Train with --model hyena --no-attention.")
    with device:
        model = Model(settings)
    model.load_state_dict(weights)
    return model


def windows(fasta: Path, size: int) -> Iterator[bytearray]:
    """The bases in windows of `size` + 1 that overlap by one, since the last is only a target."""
    bases = bytearray()
    for piece in data.read_bases(fasta):
        bases += piece
        while len(bases) > size:
            yield bases[: size + 1]
            del bases[:size]
    if len(bases) > 1:
        yield bases


@torch.inference_mode()
def score(model: Model, chunks: Iterator[bytearray], device: torch.device) -> tuple[int, float]:
    """How many bases were predicted, and their loss in bits."""
    states = [None] * len(model.layers)
    count, nats = 0, torch.zeros((), dtype=torch.float64, device=device)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        for chunk in chunks:
            tokens = torch.frombuffer(chunk, dtype=torch.uint8).to(device).long()[None]
            nats += ng.parallel_cross_entropy(model(tokens[:, :-1], states), tokens[:, 1:]).sum(dtype=torch.float64)
            count += len(chunk) - 1
    return count, nats.item() / math.log(2)


def peak_memory(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.max_memory_allocated(device) / 2**20:,.0f} MiB on the GPU"
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10:,.0f} MiB in this process"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="the folder of a training run")
    parser.add_argument("--fasta", type=Path, default=data.GENOME, help="a FASTA file or its .gz (default: E. coli)")
    parser.add_argument("--chunk", type=int, default=32768, help="bases in a chunk (default: 32768)")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.chunk < 1:
        parser.error(f"--chunk is {args.chunk}. Pass 1 or more.")

    try:
        model = load(args.run, args.device)
        started = time.perf_counter()
        count, bits = score(model, windows(args.fasta, args.chunk), args.device)
    except (OSError, data.DataError) as error:
        sys.exit(str(error))
    if count == 0:
        sys.exit(f"{args.fasta} has fewer than two bases. Pass another --fasta.")
    print(f"Streamed    {count:,} bases in chunks of {args.chunk:,}, in {time.perf_counter() - started:.1f} s")
    print(f"Loss        {bits / count:.4f} bits a base")
    print(f"Peak memory {peak_memory(args.device)}")


if __name__ == "__main__":
    main()
