"""The loop that makes tokens."""

from collections.abc import Callable, Iterator, Sequence

import torch

from narrowgauge.cli.errors import UserError
from narrowgauge.cli.generate.decoder import Decoder
from narrowgauge.cli.generate.model import LanguageModel
from narrowgauge.cli.generate.sampling import Chooser


def continuation(model: LanguageModel, prompt: Sequence[int], count: int, choose: Chooser) -> Iterator[int]:
    """The `count` tokens after `prompt`. A GPU works on the next one while the caller has the last."""
    device = model.precision.device
    decoder = Decoder(model, len(prompt) + count - 1)
    logits = decoder.read(torch.tensor(prompt, device=device))
    for index in range(count):
        token = choose(logits)
        fetch = _start_fetch(torch.stack([token, logits.max().isfinite()]))
        is_last = index == count - 1
        # The first token does not wait for the kernels of the first step to be compiled.
        runs_ahead = device.type == "cuda" and index > 0
        if runs_ahead and not is_last:
            logits = decoder.step(token)
        value, is_finite = fetch()
        if not is_finite:
            raise UserError(
                f"the logits of new token {index + 1} are not finite. Try --dtype float32 without --recipe. "
                "If that fails too, the weights are damaged."
            )
        yield value
        if not runs_ahead and not is_last:
            logits = decoder.step(token)


def _start_fetch(values: torch.Tensor) -> Callable[[], list[int]]:
    """The result waits for these values alone, and not for what is queued after them."""
    if not values.is_cuda:
        return values.tolist
    host, copied = values.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def finish() -> list[int]:
        copied.synchronize()
        return host.tolist()

    return finish
