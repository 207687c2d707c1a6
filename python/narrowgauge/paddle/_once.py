"""Paddle frees a `PyLayer`'s context after one backward pass, whatever `retain_graph` says, and crashes in a second."""

import paddle


class Once:
    """Turns that crash into an error. A node's `backward` sets `is_spent`."""

    def __init__(self, op: str) -> None:
        self._op, self.is_spent = op, False

    def guard(self, *results: paddle.Tensor) -> None:
        for result in results:
            if not result.stop_gradient:
                result._register_grad_hook(self._check)

    def _check(self, gradient: paddle.Tensor) -> None:
        if self.is_spent:
            raise NotImplementedError(
                f"{self._op}: backward is passing through one call of it a second time, which Paddle cannot do even "
                "with retain_graph=True. Sum the losses and call backward once, or run the forward pass again."
            )
