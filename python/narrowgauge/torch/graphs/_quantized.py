"""Quantized results of a graph. It writes their codes and scales, and each replay wraps those anew."""

from typing import Any

import torch

from narrowgauge.torch.graphs._stages import Function, Host, Tensors
from narrowgauge.torch.tensor._encoded import Assembler, Encoded


class QuantizingStage:
    """A `Stage` whose function may return quantized tensors. The back end sees only plain ones."""

    def __init__(self, backend: Host, function: Function, layouts: Tensors, lends: bool) -> None:
        assemblers: list[Assembler] = []  # One for each result.

        def with_plain_results(tensors: Tensors) -> list[torch.Tensor | None]:
            plain: list[torch.Tensor | None] = []
            assemblers.clear()
            for result in function(tensors):
                parts, assemble = result._apart() if isinstance(result, Encoded) else ([result], next)
                plain += parts
                assemblers.append(assemble)
            return plain

        self._assemblers, self._stage = assemblers, backend.stage(with_plain_results, layouts, lends)

    def __call__(self, tensors: Tensors) -> list[Any]:
        plain = iter(self._stage(tensors))
        return [assemble(plain) for assemble in self._assemblers]

    def recall(self) -> None:
        self._stage.recall()
