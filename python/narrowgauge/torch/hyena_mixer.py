"""The mixer of a HyenaLayer: its parameters, their initial values, and its state."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from narrowgauge import _arguments, _specs
from narrowgauge._conv import CHANNELS_PER_FILTER
from narrowgauge.torch import _ranks, _rng
from narrowgauge.torch._call import Call
from narrowgauge.torch._module import Device, Initializer, Module
from narrowgauge.torch._plans import plain
from narrowgauge.torch._sharding import Parallelism, shard_marks
from narrowgauge.torch.attention._context_parallel import read_context

Kind = Literal["short", "medium", "long"]
State = tuple[torch.Tensor, ...]

# StripedHyena 2's sizes: taps, or the long filter's modes.
_FILTER_SIZES = {"short": 7, "medium": 128, "long": 16}
_ALONE = Parallelism()

# The tensors of each kind, by their names in `_specs.HyenaMixer`.
_TENSORS = {
    "short": ("projection_weight", "weight"),
    "medium": ("projection_weight", "weight", "decay", "skip"),
    "long": ("projection_weight", "log_rates", "residues", "skip"),
}


def _initialize_taps(weight: torch.Tensor) -> None:
    bound = weight.shape[1] ** -0.5
    weight.uniform_(-bound, bound)


def _initialize_log_rates(log_rates: torch.Tensor) -> None:
    log_rates.copy_(torch.empty_like(log_rates, dtype=torch.float32).uniform_(0.01, 0.1).log() - 1)


def _decay(groups: int, taps: int) -> torch.Tensor:
    """From the first tap to the last, a group falls by a factor between exp(0.01) and exp(100)."""
    rates = torch.logspace(-2, 2, groups, dtype=torch.float64, device="cpu")
    return torch.outer(-rates, torch.linspace(0, 1, taps, dtype=torch.float64, device="cpu")).exp()


class Context(NamedTuple):
    """A module's `cp_group`."""

    group: Any = None

    def __deepcopy__(self, memo: object) -> "Context":
        return self  # A module's copy is shared by the same ranks.


def check_context(op: str, cp_group: Any, cp_global_ranks: Any, cp_stream: Any, cp_comm_type: str) -> None:
    """It takes what attention takes, so that one call serves every layer of a striped stack."""
    if isinstance(cp_group, list | tuple):
        raise ValueError(
            f"{op}: cp_group is a pair of groups, but halos go between any neighbours. Pass one group that has the "
            "ranks of both, in the order of their shares."
        )
    read_context(op, cp_group, cp_global_ranks, cp_stream, cp_comm_type)


def _is_really_exporting() -> bool:
    from narrowgauge.torch._tracing import dynamo

    return dynamo.is_exporting()


class HyenaMixer(Module):
    """From [batch, 3 * hidden, length] to [batch, hidden, length]. `HyenaLayer` describes the options and state."""

    projection_weight: torch.Tensor
    decay: torch.Tensor
    _context = Context()

    def __init__(
        self,
        hidden_size: int,
        kind: Kind,
        num_groups: int | None,
        filter_size: int | None,
        projection_filter_size: int,
        params_dtype: torch.dtype | None,
        device: Device,
        parallelism: Parallelism = _ALONE,
        get_rng_state_tracker: _rng.GetTracker | None = None,
    ) -> None:
        super().__init__(device, params_dtype)
        op = self._op
        _arguments.choose(op, "kind", kind, _FILTER_SIZES)
        if num_groups is None:
            num_groups = hidden_size if kind == "long" else hidden_size // math.gcd(hidden_size, CHANNELS_PER_FILTER)
        groups = _arguments.count(op, "num_groups", num_groups, least=1)
        if hidden_size % groups:
            raise ValueError(f"{op}: num_groups is {groups}. Pass a divisor of hidden_size, {hidden_size}.")
        size = _arguments.count(op, "filter_size", _FILTER_SIZES[kind] if filter_size is None else filter_size, least=1)
        taps = _arguments.count(op, "projection_filter_size", projection_filter_size, least=1)
        self._kind = kind
        self._parallelism, self._get_tracker = parallelism, get_rng_state_tracker
        self._hidden_size = hidden_size = parallelism.share(op, "hidden_size", hidden_size)
        groups = parallelism.share(op, "num_groups", groups)

        self._add_parameter("projection_weight", (3 * hidden_size, taps), _initialize_taps)
        if kind == "long":
            self._add_parameter("log_rates", (groups, size), _initialize_log_rates)
            self._add_parameter(
                "residues", (groups, size), functools.partial(torch.nn.init.normal_, std=0.1 / size**0.5)
            )
        else:
            self._add_parameter("weight", (groups, size), _initialize_taps)
        if kind == "medium":
            self.register_buffer("decay", self._own_decay(groups, size).to(self._initial_device, self._initial_dtype))
        if kind != "short":
            bound = taps**-0.5
            self._add_parameter("skip", (hidden_size,), functools.partial(torch.nn.init.uniform_, a=-bound, b=bound))

    def _add_parameter(self, name: str, shape: tuple[int, ...], initializer: Initializer | None) -> None:
        if self._get_tracker and initializer:
            initializer = _rng.initializing(initializer, self._get_tracker, None)
        super()._add_parameter(name, shape, initializer)
        self._mark(name, shard_marks(0))

    def _own_decay(self, groups: int, taps: int) -> torch.Tensor:
        """It differs from rank to rank, so a medium mixer needs its group when it is built."""
        first = groups * self._parallelism.rank(self._op)
        return _decay(groups * self._parallelism.size, taps)[first : first + groups].clone()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self._kind == "medium":
            self.decay = self._own_decay(*self.decay.shape).to(self.projection_weight)

    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: list[int] | None = None, cp_stream: Any = None, cp_comm_type: str = "p2p"
    ) -> None:
        check_context(self._op, cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        self._context = Context(cp_group)

    @property
    def cp_group(self) -> Any:
        return self._context.group

    def _state_parts(self, op: str, state: State | None, return_state: bool) -> State:
        if (state is not None or return_state) and _ranks.ranks_of(self.cp_group):
            raise NotImplementedError(
                f"{op}: {'return_state' if state is None else 'initial_state'} is given, but the ranks of cp_group "
                "share each sequence. Call set_context_parallel_group(None) before you stream."
            )
        if state is None:
            return ()
        if not isinstance(state, tuple | list):
            raise TypeError(f"{op}: initial_state is {_arguments.show(state)}. Pass the tuple that return_state gives.")
        if len(state) != (parts := 2 if self._kind == "long" else 1):
            raise ValueError(
                f"{op}: initial_state has length {len(state)}, but that of a {self._kind} mixer has {parts}. "
                "Pass the state that this layer returned."
            )
        return tuple([plain(op, f"initial_state[{index}]", part) for index, part in enumerate(state)])

    def _describe(self, add: Callable[[str], _specs.Slot], state_parts: int, return_state: bool) -> _specs.HyenaMixer:
        """`add(name)` gives the slot of one of this module's tensors. The initial state is in the slots from 1 on."""
        ranks = _ranks.ranks_of(self.cp_group)
        if ranks is not None and torch.compiler.is_exporting() and _is_really_exporting():
            raise NotImplementedError(
                f"{self._op}: cp_group is set, but an exported program cannot communicate. Call "
                "set_context_parallel_group(None) first."
            )
        slots: dict[str, Any] = {name: add(name) for name in _TENSORS[self._kind]}
        return _specs.HyenaMixer(tuple(range(1, 1 + state_parts)), return_state, ranks=ranks, **slots)

    def forward(self, x: torch.Tensor, *, initial_state: State | None = None, return_state: bool = False) -> Any:
        call = Call(self._op, "the input", x)
        if x.ndim != 3 or x.shape[1] != 3 * self._hidden_size:
            raise ValueError(
                f"{self._op}: the input has shape {list(x.shape)}. Pass [batch, {3 * self._hidden_size}, length]."
            )
        parts = self._state_parts(self._op, initial_state, return_state)
        for index, part in enumerate(parts):
            call.add(f"initial_state[{index}]", part)
        mixer = self._describe(lambda name: call.add(name, getattr(self, name)), len(parts), bool(return_state))
        y, *state = call.results(_specs.HyenaMixerPass(0, mixer))
        return (y, tuple(state)) if return_state else y

    def extra_repr(self) -> str:
        return f"hidden_size={self._hidden_size}, kind={self._kind}"
