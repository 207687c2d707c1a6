"""Scores and embeds each record of a FASTA file with Evo 2, a chunk at a time.

    python examples/embed_with_evo2.py evo2-7b-1m.yml evo2_7b.pt genes.fasta --out genes.safetensors

The configuration and the checkpoint are Evo 2's own, and `vtx` must be installed. It prints each record's mean
log-likelihood, and saves the mean of one layer's outputs under the record's name. Every base sees all before it.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import yaml

import narrowgauge.compat
import narrowgauge.torch as ng
from narrowgauge import data
from narrowgauge.compat.vortex import allow_missing_flash_attn, stream, swap_operators


def load(config: Path, checkpoint: Path) -> Any:
    narrowgauge.compat.enable()  # Vortex looks for Transformer Engine when it is imported.
    allow_missing_flash_attn()
    from vortex.model.model import StripedHyena
    from vortex.model.utils import dotdict, load_checkpoint

    settings = dotdict(yaml.safe_load(config.read_text()))
    settings.use_flash_attn = False  # The swap brings attention of its own.
    with contextlib.redirect_stdout(sys.stderr):
        model = StripedHyena(settings)
        load_checkpoint(model, checkpoint)
    swap_operators(model)
    return model.eval()


def read_fasta(path: Path) -> dict[str, bytearray]:
    records: dict[str, bytearray] = {}
    for header, bases in data.read_records(path):
        name = (header.split() or [""])[0].encode(errors="replace").decode()
        if name in records:
            sys.exit(f"{path} has two records named {name!r}. Rename one.")
        records[name] = bases
    if short := [name for name, bases in records.items() if len(bases) < 2]:
        sys.exit(f"{path} has fewer than two bases in {short[0]!r}, so nothing to predict. Remove that record.")
    return records


def sums(model: Any, bases: bytearray, layer: str, chunk_size: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each chunk's loss in nats, and the sum of its embeddings."""
    tokens = torch.frombuffer(bases, dtype=torch.uint8)[None]  # Evo 2's tokens are bytes.
    for start, logits, embeddings in stream(model, tokens, chunk_size=chunk_size, layer_names=[layer]):
        targets = tokens[:, start + 1 : start + 1 + chunk_size].to(logits.device, torch.int64)
        losses = ng.parallel_cross_entropy(logits[:, : targets.shape[1]], targets)
        yield losses.sum(dtype=torch.float64), embeddings[layer][0].sum(0, dtype=torch.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="the model's YAML file")
    parser.add_argument("checkpoint", type=Path, help="its .pt file")
    parser.add_argument("fasta", type=Path, help="a FASTA file or its .gz")
    parser.add_argument("--out", type=Path, default=Path("embeddings.safetensors"), help="(default: %(default)s)")
    parser.add_argument("--layer", default="blocks.28.mlp.l3", help="the module to embed with (default: %(default)s)")
    parser.add_argument("--chunk", type=int, default=8192, help="bases in a chunk (default: %(default)s)")
    args = parser.parse_args()
    if args.chunk < 1:
        parser.error(f"--chunk is {args.chunk}. Pass 1 or more.")
    if args.out.is_dir() or not args.out.parent.is_dir():
        parser.error(f"--out is {args.out}. Pass a file in a folder that exists.")
    if not torch.cuda.is_available():
        sys.exit("Vortex needs a CUDA device, and PyTorch finds none.")

    try:
        records = read_fasta(args.fasta)
        model = load(args.config, args.checkpoint)
    except (OSError, data.DataError) as error:
        sys.exit(str(error))
    if args.layer not in dict(model.named_modules()):
        parser.error(f"--layer is {args.layer}. Pass a module's name, such as blocks.{len(model.blocks) - 1}.mlp.l3.")

    means = {}
    print("name\tbases\tmean log-likelihood")
    try:
        for name, bases in records.items():
            losses, embeddings = zip(*sums(model, bases, args.layer, args.chunk), strict=True)
            means[name] = torch.stack(embeddings).sum(0).cpu() / len(bases)
            print(f"{name}\t{len(bases)}\t{-torch.stack(losses).sum().item() / (len(bases) - 1):.6f}", flush=True)
    finally:  # A record that is too long for the GPU does not lose those before it.
        if means:
            safetensors.torch.save_file(means, args.out)
    print(f"Peak memory {torch.cuda.max_memory_allocated() / 1e9:.1f} GB", file=sys.stderr)


if __name__ == "__main__":
    main()
