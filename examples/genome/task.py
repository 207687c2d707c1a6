"""The task that each framework's example solves: predict the next base of the E. coli genome with a small Llama.

The initial weights, the batches and the schedule are all here, in NumPy, so that the runs can be compared step by step.
The model is an embedding, pre-norm Transformer layers with RMSNorm, RoPE, SwiGLU and no biases, a last RMSNorm and a
head. Only the layers' products are quantized. The optimizer is Adam with its usual defaults.
"""

import argparse
import math
from collections.abc import Callable, Iterator

import numpy as np

from narrowgauge import data, recipe

BASES, HIDDEN, FFN, HEADS, LAYERS = 4, 64, 128, 2, 2
BATCH, LENGTH = 16, 64
EPSILON = 1e-5

RECIPES: dict[str, recipe.Recipe | None] = {
    "delayed": recipe.DelayedScaling(amax_history_len=16),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(),
    "fp32": None,
}

# Each takes int64 [BATCH, LENGTH + 1] bases and returns the mean loss, in nats, of predicting all but the first.
TrainStep = Callable[[np.ndarray, float], float]  # It also takes the learning rate.
Evaluate = Callable[[np.ndarray], float]


def initial_weights() -> dict[str, np.ndarray]:
    """FP32, by their names under PyTorch. A product's weight is [outputs, inputs].

    The QKV weight holds all queries, then all keys, then all values. `fc1_weight` holds the gate's half first.
    """
    generator = np.random.default_rng(0)

    def normal(*shape: int, deviation: float = 0.05) -> np.ndarray:
        return deviation * generator.standard_normal(shape, np.float32)

    weights = {"embedding.weight": normal(BASES, HIDDEN, deviation=0.2)}
    for index in range(LAYERS):
        attention, mlp = f"layers.{index}.self_attention", f"layers.{index}.layernorm_mlp"
        weights |= {
            f"{attention}.layernorm_qkv.layer_norm_weight": np.ones(HIDDEN, np.float32),
            f"{attention}.layernorm_qkv.weight": normal(3 * HIDDEN, HIDDEN, deviation=0.1),
            f"{attention}.proj.weight": normal(HIDDEN, HIDDEN),
            f"{mlp}.layer_norm_weight": np.ones(HIDDEN, np.float32),
            f"{mlp}.fc1_weight": normal(2 * FFN, HIDDEN),
            f"{mlp}.fc2_weight": normal(HIDDEN, FFN),
        }
    return weights | {"norm.weight": np.ones(HIDDEN, np.float32), "head.weight": normal(BASES, HIDDEN)}


def read_genome() -> np.ndarray:
    """Its bases, as 0 to 3."""
    sequence = b"".join(data.read_bases(data.GENOME))
    return np.frombuffer(sequence.translate(bytes.maketrans(b"ACGT", bytes(range(BASES)))), np.uint8)


def batches(bases: np.ndarray, count: int) -> Iterator[np.ndarray]:
    generator = np.random.default_rng(1)
    for _ in range(count):
        starts = generator.integers(len(bases) - LENGTH, size=(BATCH, 1))
        yield bases[starts + np.arange(LENGTH + 1)].astype(np.int64)


def learning_rate(step: int, steps: int) -> float:
    """It rises for a twentieth of the run, and falls to nothing."""
    return 3e-3 * min(20 * (step + 1) / steps, 1 - step / steps)


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipe", choices=RECIPES, default="delayed")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--held-out-batches", type=int, default=100)
    options = parser.parse_args()
    for name in ("steps", "held_out_batches"):
        if getattr(options, name) < 1:
            parser.error(f"--{name.replace('_', '-')} is {getattr(options, name)}. Pass 1 or more.")
    return options


def run(options: argparse.Namespace, train_step: TrainStep, evaluate: Evaluate) -> None:
    """Trains on all but the genome's last twentieth, and reports bits a base. Guessing costs 2."""
    genome = read_genome()
    training, held_out = np.split(genome, [len(genome) - len(genome) // 20])
    losses = []
    for step, batch in enumerate(batches(training, options.steps)):
        losses.append(train_step(batch, learning_rate(step, options.steps)))
        if (step + 1) % math.ceil(options.steps / 10) == 0:
            print(f"step {step + 1:5}: {np.mean(losses) / math.log(2):.5f} bits a base", flush=True)
            losses.clear()
    loss = np.mean([evaluate(batch) for batch in batches(held_out, options.held_out_batches)])
    print(f"held out:   {loss / math.log(2):.5f} bits a base")
