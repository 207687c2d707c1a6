"""GroupedLinear and GroupedMLP: the experts of a mixture."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from narrowgauge import _arguments, _specs
from narrowgauge._modes import Mode
from narrowgauge._specs.experts import ExpertLoopPass
from narrowgauge.recipe import CustomRecipe
from narrowgauge.torch import _activations, _inspection, _ranks, _recompute, _rng, _row_counts
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._compiler import constant_in_graph, is_tracing
from narrowgauge.torch._data_parallel.layouts import ExpertShare, has_others_among, split_modules
from narrowgauge.torch._module import Device, Initializer
from narrowgauge.torch._products import ProductModule

__all__ = ["GroupedLinear", "GroupedMLP"]

MOST_EXPERTS = 1024  # Their weights' addresses ride in a kernel's parameters.


def _share_experts(op: str, num_gemms: int, ep_group: Any) -> ExpertShare:
    total = _arguments.count(op, "num_gemms", num_gemms, least=1)
    _ranks.check_group(op, "ep_group", ep_group)
    ranks = _ranks.ranks_of(ep_group)
    size, rank = (1, 0) if ranks is None else (ranks.size, ranks.rank)
    if total % size:
        raise ValueError(
            f"{op}: num_gemms is {total}, which does not divide among the {size} ranks of ep_group. Pass a multiple "
            f"of {size}."
        )
    if (count := total // size) > MOST_EXPERTS:
        raise ValueError(f"{op}: num_gemms is {total}, but the limit is {size * MOST_EXPERTS}. Use several modules.")
    return ExpertShare(None if ranks is None else ep_group, total, rank * count, count)


@constant_in_graph
def _needs_loop(experts: "_Experts", mode: Mode, stage: int) -> bool:
    """Grouped products take operands of one kind, from our own quantizers. A custom recipe may have others."""
    if not (mode.spec and isinstance(mode.recipe, CustomRecipe)):
        return False
    quantizers = experts._describe_custom(stage * experts.num_gemms, mode.recipe)[:3]
    return any(quantizer.custom or quantizer.scaling != quantizers[0].scaling for quantizer in quantizers)


@constant_in_graph
def _is_debugged_apart(experts: "_Experts", mode: Mode) -> bool:
    """Whether a debugger changes the quantization of some experts, and not of all alike."""
    return len(set(_inspection.changes(experts, mode.spec))) > 1


class _Experts(ProductModule):
    """A module whose linear stages have a weight for each of `num_gemms` experts."""

    num_gemms: int

    def _hold(self, share: ExpertShare) -> None:
        self._experts, self.num_gemms = share, share.held
        if share.group is not None:
            split_modules.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self._experts)

    def _begin_sharding(self, name: str, whole: torch.Tensor) -> None:
        shard: Any = self._parameters[name]
        if has_others_among(self._experts.group, ranks := shard.device_mesh.mesh.flatten().tolist()):
            raise ValueError(
                f"{self._op}: fully_shard's mesh has the ranks {ranks}, but those of ep_group hold different experts. "
                "Shard this module first, on a mesh of the ranks that hold the same ones."
            )
        super()._begin_sharding(name, whole)

    def _names(self, stem: str) -> list[str]:
        """With the numbers that the experts have in the whole model."""
        return [f"{stem}{self._experts.first + expert}" for expert in range(self.num_gemms)]

    def _add_stage(self, stage: int, prefix: str, shape: tuple[int, int], initializer: Initializer | None) -> None:
        names = zip(self._names(f"{prefix}weight"), self._names(f"{prefix}bias"), strict=True)
        for product, (weight, bias) in enumerate(names, stage * self.num_gemms):
            self._add_weight(weight, shape, initializer, product)
            self._add_bias(bias, shape[0], self.use_bias)

    def _describe_stage(
        self, blocks: Blocks, stage: int, prefix: str, adds_bias: bool, counts: _specs.RowCounts
    ) -> _specs.Linear:
        weights, biases = self._names(f"{prefix}weight"), self._names(f"{prefix}bias") if adds_bias else ()
        return self._describe_product(blocks, stage * self.num_gemms, weights, biases, counts)

    def _needs_loop(self, stage: int = 0) -> bool:
        return _needs_loop(self, _recompute.mode_for(self), stage)

    def _run_experts(
        self, inp: torch.Tensor, m_splits: _row_counts.Counts, is_first_microbatch: bool | None, loops: bool = False
    ) -> torch.Tensor:
        inputs = self._inputs(inp)
        if isinstance(m_splits, torch.Tensor) and m_splits.device == inp.device and not loops:
            counts = _specs.RowCounts(inputs.add("m_splits", m_splits))
        elif isinstance(m_splits, torch.Tensor) and is_tracing() and not loops:
            counts = _specs.RowCounts(inputs.add("m_splits", m_splits.to(inp.device)))
        else:
            values = _row_counts.on_host(self._op, m_splits, self.num_gemms)
            _row_counts.check_total(self._op, values, inp)
            counts = _specs.RowCounts(None, values) if loops else _row_counts.describe(values, inp, inputs.add)
        return self._run_blocks(inputs, is_first_microbatch, (counts, loops))[0]


class GroupedLinear(_Experts):
    """`num_gemms` linear layers of one shape, each applied to its own consecutive rows of the input.

    Expert `i` has the parameters `weight{i}` and `bias{i}`, and scales of its own. The options are those of `Linear`;
    `return_bias` returns a list of the biases. The number of launches does not depend on the number of experts.

    `parallel_mode` shares out each weight, but the module does not communicate. As in Transformer Engine, that is left
    to whatever moves the tokens to their experts and back.

    With `ep_group`, each of its ranks holds an equal run of the experts, under their numbers in the whole, and
    `distributed.dispatch_tokens` brings it their rows. The attribute `num_gemms` is then the rank's.
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Initializer | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Device = None,
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        name: str | None = None,
        *,
        ep_group: Any = None,
    ) -> None:
        share = _share_experts("GroupedLinear", num_gemms, ep_group)
        super().__init__(share.held, device, params_dtype, fuse_wgrad_accumulation, delay_wgrad_compute, name)
        self._hold(share)
        sharing = {"tp_group": tp_group, "tp_size": tp_size, "sequence_parallel": sequence_parallel, "ub_name": ub_name}
        parallelism = self._share_among_ranks(self._op, sharing)
        _arguments.refuse(self._op, ub_overlap_rs=ub_overlap_rs, ub_overlap_ag=ub_overlap_ag)
        self._track_rng(get_rng_state_tracker, rng_tracker_name)
        _arguments.functions(self._op, init_method=init_method)
        self._read_features(in_features, out_features, parallel_mode)
        if parallel_mode == "row" and parallelism.size > 1 and bias and not return_bias:
            raise ValueError(
                f"{self._op}: bias is True and parallel_mode is 'row', so the caller's sum over the ranks would "
                "repeat it. Pass return_bias=True and add it after the sum, or bias=False."
            )
        self.use_bias = bias
        self.return_bias = return_bias
        self.save_original_input = save_original_input
        self.weight_names, self.bias_names = self._names("weight"), self._names("bias")
        self._looped = False
        self._add_stage(0, "", (self.out_features, self.in_features), init_method)
        self._mark_product(self.weight_names, self.bias_names, parallel_mode)

    def forward(self, inp: torch.Tensor, m_splits: _row_counts.Counts, is_first_microbatch: bool | None = None) -> Any:
        """`m_splits` counts each expert's rows. It may be a tensor on the input's device, which the host never reads.

        Rows past the sum of such counts on a GPU give zeros. Anywhere else, counts must add up to the input's rows.
        """
        mode = _recompute.mode_for(self)
        loops = _needs_loop(self, mode, 0)
        if _inspection.has_been_on and not loops:
            apart = _is_debugged_apart(self, mode)
            loops = apart if is_tracing() else _recompute.as_at_first((self, "apart"), (apart,))[0]
        out = self._run_experts(inp, m_splits, is_first_microbatch, loops)
        return (out, [getattr(self, name) for name in self.bias_names]) if self.return_bias else out

    def _describe_pass(self, blocks: Blocks, dtype: str | None, tf32: bool, *options: Any) -> tuple[Any, ...]:
        counts, loops = options
        adds_bias = self.use_bias and not self.return_bias
        if loops != self._looped:  # The two ways lay their caches out differently.
            self._looped = loops
            self._weight_caches.clear()
        if not loops:
            block = _specs.Block((self._describe_stage(blocks, 0, "", adds_bias, counts),))
            return _specs.BlocksPass(0, (block,), blocks.mode.spec, dtype, tf32)
        linears = tuple(
            self._describe_product(blocks, expert, (weight,), (bias,) if adds_bias else ())
            for expert, (weight, bias) in enumerate(zip(self.weight_names, self.bias_names, strict=True))
        )
        return ExpertLoopPass(0, linears, counts.values, blocks.mode.spec, dtype, tf32)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"num_gemms={self.num_gemms}, {sizes}, bias={self.use_bias}"


class GroupedMLP(_Experts):
    """A `GroupedLinear`, an activation and another, in one pass. The activation and its gradient write quantized.

    Expert `i` has the parameters `fc1_weight{i}`, `fc1_bias{i}`, `fc2_weight{i}` and `fc2_bias{i}`. The options are
    those of `LayerNormMLP`. `ep_group` and the arguments of a call are those of `GroupedLinear`.
    """

    def __init__(
        self,
        num_gemms: int,
        hidden_size: int,
        ffn_hidden_size: int,
        *,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        bias: bool = True,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        checkpoint: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        name: str | None = None,
        get_rng_state_tracker: _rng.GetTracker | None = None,
        ep_group: Any = None,
    ) -> None:
        op = "GroupedMLP"
        share = _share_experts(op, num_gemms, ep_group)
        super().__init__(2 * share.held, device, params_dtype, fuse_wgrad_accumulation, delay_wgrad_compute, name)
        self._hold(share)
        self._track_rng(get_rng_state_tracker)
        _arguments.functions(op, init_method=init_method, output_layer_init_method=output_layer_init_method)
        self.checkpoint = checkpoint
        self.activation = activation
        self.activation_params = _activations.checked_params(op, activation, activation_params)
        self.use_bias = bias
        hidden_size = _arguments.count(op, "hidden_size", hidden_size)
        ffn_hidden_size = _arguments.count(op, "ffn_hidden_size", ffn_hidden_size)
        fc1_rows = ffn_hidden_size * (2 if activation in _activations.GATED else 1)
        self._add_stage(0, "fc1_", (fc1_rows, hidden_size), init_method)
        self._add_stage(1, "fc2_", (hidden_size, ffn_hidden_size), output_layer_init_method)

    def forward(
        self, inp: torch.Tensor, m_splits: _row_counts.Counts, is_first_microbatch: bool | None = None
    ) -> torch.Tensor:
        if self._needs_loop(0) or self._needs_loop(1):
            raise NotImplementedError(
                f"{self._op}: the CustomRecipe has a quantizer that is written in Python, or operands of different "
                "kinds, which is not supported. Use two GroupedLinear modules."
            )
        return self._run_experts(inp, m_splits, is_first_microbatch)

    def _describe_blocks(self, blocks: Blocks, *options: Any) -> Sequence[_specs.Block]:
        linears = (self._describe_stage(blocks, i, f"fc{i + 1}_", self.use_bias, options[0]) for i in range(2))
        activation = _specs.Activation(self.activation, **self.activation_params)
        return (_specs.Block(tuple(linears), activation=activation, recompute=bool(self.checkpoint)),)

    def extra_repr(self) -> str:
        return f"num_gemms={self.num_gemms}, activation={self.activation}, bias={self.use_bias}"
