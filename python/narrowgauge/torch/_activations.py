"""The options of an MLP's activation."""

from collections.abc import Mapping

from narrowgauge import _activations
from narrowgauge._activations import GATED as GATED
from narrowgauge._activations import PLAIN as PLAIN
from narrowgauge.torch._module import WatchedDict


def checked_params(op: str, activation: str, params: Mapping[str, float] | None) -> WatchedDict:
    return WatchedDict(_activations.checked_params(op, activation, params))
