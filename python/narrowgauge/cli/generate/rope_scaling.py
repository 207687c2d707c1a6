"""The frequencies of a Hugging Face model's rotary embedding, with its scaling to longer sequences."""

import math
from typing import NamedTuple

import torch

from narrowgauge.cli.generate.config import Fields


class Rotation(NamedTuple):
    frequencies: torch.Tensor  # FP32, in radians a token, for each pair of channels.
    most_tokens: int
    magnitude: float = 1.0  # Multiplies queries and keys.


def read(config: Fields, head_size: int) -> Rotation:
    """transformers 4 writes `rope_theta` and `rope_scaling`, and transformers 5 joins them in `rope_parameters`."""
    options = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    kind = options.only("rope_type" if "rope_type" in options.values else "type", "default", "linear", "llama3", "yarn")
    for fields in (config, options):
        fields.only("partial_rotary_factor", 1)
    config.only("rope_interleaved", False)
    base = options.number("rope_theta", config.number("rope_theta", 10000, above=1), above=1)
    frequencies = 1 / base ** (torch.arange(0, head_size, 2, dtype=torch.float32, device="cpu") / head_size)
    positions = config.count("max_position_embeddings", 2048)
    if kind == "default":
        return Rotation(frequencies, positions)

    factor = options.number("factor")
    trained = options.count("original_max_position_embeddings", positions)
    if kind == "linear":
        kept, magnitude = torch.zeros_like(frequencies), 1.0
    elif kind == "llama3":
        kept, magnitude = _llama3_share(options, trained * frequencies / math.tau), 1.0
    else:
        kept, magnitude = _yarn_share(options, len(frequencies), base, trained), _yarn_magnitude(options, factor)
    scaled = torch.lerp(frequencies / factor, frequencies, kept.clamp(0, 1))
    return Rotation(scaled, max(positions, int(trained * factor)), magnitude)


def _llama3_share(options: Fields, turns: torch.Tensor) -> torch.Tensor:
    """How far each pair keeps its own frequency, from its turns in the trained length."""
    low = options.number("low_freq_factor")
    return (turns - low) / (options.number("high_freq_factor", above=low) - low)


def _yarn_share(options: Fields, pairs: int, base: float, trained: int) -> torch.Tensor:
    """YaRN's ramp is straight in a pair's index, between the pairs that make given numbers of turns."""
    turns = options.number("beta_fast", 32), options.number("beta_slow", 1)
    first, last = (pairs * math.log(trained / (math.tau * count), base) for count in turns)
    if options.typed("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return 1 - (torch.arange(pairs, dtype=torch.float32, device="cpu") - first) / (last - first or 1e-3)


def _yarn_magnitude(options: Fields, factor: float) -> float:
    options.only("mscale", None)
    options.only("mscale_all_dim", None)
    return options.number("attention_factor", 1 + math.log(max(factor, 1)) / 10)
