"""HyenaLayer."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch

from narrowgauge import _arguments, _specs
from narrowgauge._attention import is_sequence_first
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._blocks_module import BlocksModule
from narrowgauge.torch._inspection import child_name
from narrowgauge.torch._module import Device, Initializer, is_fusable
from narrowgauge.torch._plans import plain
from narrowgauge.torch._residual import add_residual
from narrowgauge.torch.hyena_mixer import Context, HyenaMixer, Kind, State, check_context
from narrowgauge.torch.layernorm_mlp import LayerNormMLP
from narrowgauge.torch.linear import LayerNormLinear, Linear

__all__ = ["HyenaLayer"]

_OP = "HyenaLayer"
# The children that the layer's own pass stands in for.
_CHILDREN = {"layernorm_qkv": LayerNormLinear, "mixer": HyenaMixer, "proj": Linear, "layernorm_mlp": LayerNormMLP}


class HyenaLayer(BlocksModule):
    """StripedHyena 2's block: `x += proj(mixer(layernorm_qkv(x)))`, then `x += layernorm_mlp(x)`, with RMSNorms.

    The mixer convolves each of the 3 * `hidden_size` channels with `projection_filter_size` taps, takes them as
    interleaved triples (q, k, v), and gives `q * (conv(k * v, h) + skip * k * v)`. By `kind`, h is:

        "short"   7 taps, and there is no skip
        "medium"  128 taps under a fixed decay
        "long"    a sum of 16 exponentials, which has no end

    `filter_size` replaces that number. The channels share `num_groups` filters: by default one for every 16
    channels, or for each channel of a long layer. `bias` is that of `proj`, the only one. The input is
    [batch, sequence, hidden], or with `input_format="sbhd"` [sequence, batch, hidden], which the mixer has to
    rearrange. The other options are those of `TransformerLayer`. Each rank of `tp_group` has a share of the channels,
    with their filters and their state. Each rank of `cp_group` has a share of every sequence.

    The layer is one native pass and one autograd node, unless a child is hooked or replaced, in which case it calls
    its children.
    """

    _op = _OP

    @_arguments.on_behalf_of(_OP)
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        kind: Kind,
        *,
        num_groups: int | None = None,
        filter_size: int | None = None,
        projection_filter_size: int = 3,
        layernorm_epsilon: float = 1e-5,
        activation: str = "geglu",
        activation_params: Mapping[str, float] | None = None,
        bias: bool = True,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        fuse_wgrad_accumulation: bool = False,
        checkpoint_mlp: bool = False,
        input_format: Literal["bshd", "sbhd"] = "bshd",
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        name: str | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        ub_tp_comm_overlap: bool = False,
        cp_group: Any = None,
    ) -> None:
        super().__init__()
        overlaps = dict.fromkeys(("ub_overlap_ag", "ub_overlap_rs"), ub_tp_comm_overlap)
        parallelism = self._share_among_ranks(_OP, locals() | overlaps)
        hidden_size = _arguments.count(_OP, "hidden_size", hidden_size, least=1)
        parallelism.share(_OP, "hidden_size", hidden_size)
        eps = _arguments.number(_OP, "layernorm_epsilon", layernorm_epsilon, least=0)
        _arguments.functions(_OP, output_layer_init_method=output_layer_init_method)
        _arguments.choose(_OP, "input_format", input_format, ("bshd", "sbhd"))
        self.input_format = input_format
        self.name = name

        shared: dict[str, Any] = {
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "params_dtype": params_dtype,
            "device": device,
            "get_rng_state_tracker": get_rng_state_tracker,
        }
        normalized: dict[str, Any] = shared | {"normalization": "RMSNorm", "bias": False, "init_method": init_method}
        self.layernorm_qkv = LayerNormLinear(
            hidden_size,
            3 * hidden_size,
            eps,
            parallel_mode="column",
            name=child_name(name, "layernorm_qkv"),
            **normalized,
            **parallelism.keywords("qkv"),
        )
        self.mixer = HyenaMixer(
            hidden_size,
            kind,
            num_groups,
            filter_size,
            projection_filter_size,
            params_dtype,
            device,
            parallelism,
            get_rng_state_tracker,
        )
        self.proj = Linear(
            hidden_size,
            hidden_size,
            init_method=output_layer_init_method,
            bias=bias,
            name=child_name(name, "proj"),
            parallel_mode="row",
            **shared,
            **parallelism.keywords("proj"),
        )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            eps,
            activation=activation,
            activation_params=activation_params,
            checkpoint=checkpoint_mlp,
            output_layer_init_method=output_layer_init_method,
            name=child_name(name, "layernorm_mlp"),
            set_parallel_mode=True,
            **normalized,
            **parallelism.keywords(),
        )
        self.set_context_parallel_group(cp_group)

    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: list[int] | None = None, cp_stream: Any = None, cp_comm_type: str = "p2p"
    ) -> None:
        """From now on the ranks of `cp_group` share each sequence, as they do for attention. None ends that.

        Rank r of P has chunks r and 2P - 1 - r of 2P. That is so under each `cp_comm_type`, and the mixer's messages
        are the same. The gradients of parameters are to be summed over the ranks.
        """
        options = cp_group, cp_global_ranks, cp_stream, cp_comm_type
        check_context(_OP, *options)
        self._context = Context(cp_group)
        mixers: list[Any] = [each for each in self.mixer.modules() if hasattr(each, "set_context_parallel_group")]
        for mixer in mixers:
            mixer.set_context_parallel_group(*options)

    @property
    def cp_group(self) -> Any:
        return self._context.group

    def _check_mixer(self) -> None:
        group = self.cp_group
        if group is not None and not any(getattr(each, "cp_group", None) is group for each in self.mixer.modules()):
            raise ValueError(
                f"{_OP}: cp_group is set, but mixer is a {type(self.mixer).__name__} without it, and would see only "
                "this rank's chunks. Call set_context_parallel_group() again, on a mixer that has that method."
            )

    def forward(
        self,
        hidden_states: torch.Tensor,
        *,
        initial_state: State | None = None,
        return_state: bool = False,
        is_first_microbatch: bool | None = None,
    ) -> Any:
        """With `return_state`, the result is `(output, state)`.

        A state is a tuple of tensors whose sizes do not depend on the sequence's length. As the next call's
        `initial_state`, it continues the sequence. Gradients flow through it.
        """
        if not self._fuses():
            return self._call_children(hidden_states, initial_state, return_state, is_first_microbatch)
        parts = self.mixer._state_parts(_OP, initial_state, return_state)
        inputs = self._inputs(hidden_states)
        for part in parts:
            inputs.add("initial_state", part)
        options = len(parts), bool(return_state)
        results = self._run_blocks(inputs, is_first_microbatch, options, (*self._modules.values(),))
        return (results[0], results[1:]) if return_state else results[0]

    def _fuses(self) -> bool:
        children: Any = self._modules
        if not all(is_fusable(children[name], kind) for name, kind in _CHILDREN.items()):
            return False
        first, last, mlp = children["layernorm_qkv"], children["proj"], children["layernorm_mlp"]
        # Each module pays its own delayed gradients.
        return not (first.delay_wgrad_compute or last.delay_wgrad_compute or mlp.delay_wgrad_compute)

    def _describe_blocks(self, blocks: Blocks, *options: Any) -> Sequence[_specs.Block]:
        self._check_mixer()
        linears = self.layernorm_qkv._describe(blocks), self.proj._describe(blocks)
        mixer = self.mixer._describe(functools.partial(blocks.add_parameter, self.mixer), *options)
        mixer = mixer._replace(sequence_first=is_sequence_first(_OP, "input_format", self.input_format))
        first = self.layernorm_qkv._after_layer_norm(blocks, _specs.Block(linears, residual=True, hyena_mixer=mixer))
        return first, self.layernorm_mlp._describe(blocks, True)._replace(residual=True)

    def _call_children(
        self, x: torch.Tensor, initial_state: State | None, return_state: bool, is_first_microbatch: bool | None
    ) -> Any:
        if plain(_OP, "the input", x).ndim != 3:
            raise ValueError(
                f"{_OP}: the input has shape {list(x.shape)}. Pass three dimensions: sequence, batch and hidden, "
                "in the layer's order."
            )
        self._check_mixer()
        # A replacement may not know the keywords that it is not asked to act on.
        microbatch = {} if is_first_microbatch is None else {"is_first_microbatch": is_first_microbatch}
        streaming: dict[str, Any] = {} if initial_state is None else {"initial_state": initial_state}
        if return_state:
            streaming["return_state"] = True
        sequence_first = is_sequence_first(_OP, "input_format", self.input_format)
        to_signal, from_signal = ((1, 2, 0), (2, 0, 1)) if sequence_first else ((0, 2, 1), (0, 2, 1))

        mixed = self.mixer(self.layernorm_qkv(x, **microbatch).permute(to_signal), **streaming)
        mixed, state = mixed if return_state else (mixed, None)
        x = add_residual(_OP, self.proj(mixed.permute(from_signal), **microbatch), x)
        x = add_residual(_OP, self.layernorm_mlp(x, **microbatch), x)
        return (x, state) if return_state else x
