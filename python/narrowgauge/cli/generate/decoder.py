"""One sequence on its way through a model."""

from collections.abc import Callable
from typing import Any

import torch

import narrowgauge.torch as ng
from narrowgauge.cli.generate.model import LanguageModel
from narrowgauge.torch.hyena_mixer import State

# A longer prompt is read in parts, so that its activations stay small beside the weights.
_MOST_TOKENS_A_PASS = 4096
_SEQUENCE = 0


class Decoder:
    """Holds the cache of the attention layers and the states of the Hyena ones, for up to `capacity` tokens."""

    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self._model = model
        self._states: dict[int, State] = {}
        self._cache: ng.InferenceParams | None = None
        self._attention: dict[str, Any] = {}
        device, dtype, _ = model.precision
        self._token = torch.zeros(1, dtype=torch.int64, device=device)
        self._next: Callable[[], torch.Tensor] = self._warm_up if device.type == "cuda" else self._one_token
        if model.rope is not None:
            first = next(layer for layer in model.layers if isinstance(layer, ng.TransformerLayer)).self_attention
            heads, size = first.num_gqa_groups, first.hidden_size_per_attention_head
            self._cache = ng.InferenceParams(1, capacity, heads, size, dtype, device=device)
            self._attention = {
                "inference_params": self._cache,
                "rotary_pos_emb": model.rope(capacity).to(device),
                "window_size": None if model.window is None else (model.window - 1, 0),
            }

    def read(self, prompt: torch.Tensor) -> torch.Tensor:
        """Starts the sequence, and returns the logits of the token after `prompt`."""
        if self._model.precision.is_delayed:
            self._read(prompt, calibrating=True)
        return self._read(prompt)

    def step(self, token: torch.Tensor) -> torch.Tensor:
        """Appends one token, and returns the logits of the next, which the next step may overwrite."""
        self._token.copy_(token)
        self._announce(1)
        return self._next()

    def _read(self, prompt: torch.Tensor, calibrating: bool = False) -> torch.Tensor:
        self._states.clear()
        if self._cache is not None:
            self._cache.reset()
        for tokens in prompt.split(_MOST_TOKENS_A_PASS):
            self._announce(len(tokens))
            logits = self._pass(tokens, calibrating)
        return logits

    def _announce(self, tokens: int) -> None:
        if self._cache is not None:
            self._cache.pre_step({_SEQUENCE: tokens})

    def _one_token(self) -> torch.Tensor:
        return self._pass(self._token)

    def _warm_up(self) -> torch.Tensor:
        """Takes the first step, which makes the plans, and records the graph that takes all others."""
        first = self._one_token()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = self._one_token()

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        self._next = replay
        return first

    def _pass(self, tokens: torch.Tensor, calibrating: bool = False) -> torch.Tensor:
        model = self._model
        device, dtype, recipe = model.precision
        hidden = torch.nn.functional.embedding(tokens, model.embedding)[None]
        # Delayed scaling follows the activations only where gradients are on. No weight wants one.
        with (
            torch.set_grad_enabled(model.precision.is_delayed),
            torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
        ):
            # The outer context's end turns what the inner one has calibrated into scales.
            quantizes = recipe is not None
            with ng.autocast(quantizes, recipe=recipe), ng.autocast(quantizes and not calibrating, calibrating, recipe):
                for index, layer in enumerate(model.layers):
                    attends = isinstance(layer, ng.TransformerLayer)
                    hidden = layer(hidden, **self._attention) if attends else self._convolve(index, hidden)
            logits: torch.Tensor = model.head(model.norm(hidden[0, -1]))
        return logits

    def _convolve(self, index: int, hidden: torch.Tensor) -> torch.Tensor:
        """A state keeps its first memory, which is where a graph looks for it."""
        before = self._states.get(index)
        layer: Callable[..., tuple[torch.Tensor, State]] = self._model.layers[index]
        out, after = layer(hidden, initial_state=before, return_state=True)
        if before is None:
            self._states[index] = after
        else:
            torch._foreach_copy_(before, after)
        return out
