"""Linear and LayerNormLinear."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from narrowgauge import _arguments, _specs
from narrowgauge.torch import _quantized_results
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._compiler import run_eagerly
from narrowgauge.torch._module import Device, Initializer
from narrowgauge.torch._products import ProductModule, with_bias

__all__ = ["LayerNormLinear", "Linear"]

Split = Sequence[str] | Mapping[str, int] | None


def _split_sizes(op: str, split: Split, out_features: int) -> dict[str, int]:
    """The rows of each part of the weight, by the prefix of its name."""
    if split is None:
        return {"": out_features}
    is_collection = isinstance(split, Collection) and not isinstance(split, str)
    if not (is_collection and split and all(isinstance(name, str) for name in split)):
        raise ValueError(f"{op}: parameters_split is {split!r}. Pass a sequence of names, or a mapping to sizes.")
    named = split if isinstance(split, Mapping) else dict.fromkeys(split, out_features // len(split))
    sizes = {
        f"{name.rstrip('_')}_": _arguments.count(op, f"parameters_split['{name}']", size)
        for name, size in named.items()
    }
    if sum(sizes.values()) != out_features:
        raise ValueError(
            f"{op}: parameters_split is {split!r}, which has {sum(sizes.values())} rows in all. "
            f"Pass distinct names whose sizes add up to out_features, {out_features}."
        )
    return sizes


class _SingleProduct(ProductModule):
    """What Linear and LayerNormLinear share: one weight and bias, which may be stored in parts."""

    def _add_product(
        self,
        in_features: int,
        out_features: int,
        init_method: Initializer | None,
        bias: bool,
        return_bias: bool,
        parameters_split: Split,
        parallel_mode: str | None,
    ) -> None:
        _arguments.functions(self._op, init_method=init_method)
        self._read_features(in_features, out_features, parallel_mode)
        self.use_bias = bias
        self.return_bias = return_bias
        sizes = _split_sizes(self._op, parameters_split, int(out_features))
        if parallel_mode == "column":
            share = functools.partial(self._parallelism.share, self._op)
            sizes = {prefix: share(f"parameters_split['{prefix[:-1]}']", size) for prefix, size in sizes.items()}
        self.weight_names = [f"{prefix}weight" for prefix in sizes]
        self.bias_names = [f"{prefix}bias" for prefix in sizes]
        for name, size in zip(self.weight_names, sizes.values(), strict=True):
            self._add_weight(name, (size, self.in_features), init_method)
        for name, size in zip(self.bias_names, sizes.values(), strict=True):
            self._add_bias(name, size, bias)
        self._mark_product(self.weight_names, self.bias_names, parallel_mode)

    def _describe(self, blocks: Blocks, add_bias: bool = True) -> _specs.Linear:
        biases = self.bias_names if add_bias and self.use_bias else ()
        return self._describe_product(blocks, 0, self.weight_names, biases, split=self.parallel_mode)

    def _describe_pass(self, blocks: Blocks, dtype: str | None, tf32: bool, *options: Any) -> tuple[Any, ...]:
        spec = super()._describe_pass(blocks, dtype, tf32, *options)
        if "fp8_grad" in options:
            _quantized_results.add_gradient_quantizer(self, blocks)
        return spec

    def _with_quantized_results(self, inp: torch.Tensor, first: bool | None, fp8_output: bool, fp8_grad: bool) -> Any:
        call = {
            "module": self,
            "inp": inp,
            "is_first_microbatch": first,
            "fp8_output": fp8_output,
            "fp8_grad": fp8_grad,
        }
        results = run_eagerly(_quantized_results.run, call, f"{self._op}: it has fp8_output or fp8_grad")
        return with_bias(results, self._whole_bias() if self.return_bias else None)

    def _whole_bias(self) -> torch.Tensor:
        parts = [getattr(self, name) for name in self.bias_names]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}"


class Linear(_SingleProduct):
    """`y = x @ weight.T + bias`, quantized inside `autocast`.

    `parameters_split` stores the weight and bias in named parts. `return_bias` returns the bias after the output
    and does not add it. `fuse_wgrad_accumulation` adds the weight's gradient to `weight.main_grad`, and
    `delay_wgrad_compute` puts it off until `backward_dw()`. `save_original_input` keeps the input for backward in
    place of a quantized copy, which saves memory if something else keeps it anyway.

    Among the ranks of `tp_group`, `parallel_mode` "column" shares out the output features, and "row" the input
    features. With `sequence_parallel`, the other side of the product is shared along its first axis.
    """

    def __init__(
        self,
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
        parameters_split: Split = None,
        device: Device = None,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        save_original_input: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(1, device, params_dtype, fuse_wgrad_accumulation, delay_wgrad_compute, name)
        self._share_among_ranks(self._op, locals())
        self._track_rng(get_rng_state_tracker, rng_tracker_name)
        self._add_product(in_features, out_features, init_method, bias, return_bias, parameters_split, parallel_mode)
        self.save_original_input = save_original_input

    def forward(
        self,
        inp: torch.Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Any:
        """`is_first_microbatch=True` caches the quantized weight and overwrites `main_grad`; False reuses the cache.

        Inside `autocast`, `fp8_output` makes the output a quantized tensor, and `fp8_grad` the input's gradient.
        """
        if fp8_output or fp8_grad:
            return self._with_quantized_results(inp, is_first_microbatch, fp8_output, fp8_grad)
        (out,) = self._run_blocks(self._inputs(inp), is_first_microbatch)
        return (out, self._whole_bias()) if self.return_bias else out

    def _describe_blocks(self, blocks: Blocks, *options: Any) -> Sequence[_specs.Block]:
        return (_specs.Block((self._describe(blocks, not self.return_bias),)),)


class LayerNormLinear(_SingleProduct):
    """A LayerNorm or RMSNorm that writes its result quantized, and then a `Linear`, whose options it shares.

    It returns the output, then the bias if `return_bias`, then the norm's output if `return_layernorm_output`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        init_method: Initializer | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: Split = None,
        zero_centered_gamma: bool = False,
        device: Device = None,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(1, device, params_dtype, fuse_wgrad_accumulation, delay_wgrad_compute, name)
        if self._share_among_ranks(self._op, locals()).size > 1 and parallel_mode == "row":
            raise ValueError(
                f"{self._op}: parallel_mode is 'row', but a norm needs all of a token's features. Pass 'column'."
            )
        self._track_rng(get_rng_state_tracker)
        self._add_layer_norm(
            _arguments.count(self._op, "in_features", in_features), eps, normalization, zero_centered_gamma
        )
        self._add_product(in_features, out_features, init_method, bias, return_bias, parameters_split, parallel_mode)
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered

    def forward(
        self,
        inp: torch.Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Any:
        if fp8_output or fp8_grad:
            return self._with_quantized_results(inp, is_first_microbatch, fp8_output, fp8_grad)
        return with_bias(
            self._run_blocks(self._inputs(inp), is_first_microbatch), self._whole_bias() if self.return_bias else None
        )

    def _describe_blocks(self, blocks: Blocks, *options: Any) -> Sequence[_specs.Block]:
        linear = self._describe(blocks, not self.return_bias)
        block = self._after_layer_norm(blocks, _specs.Block((linear,), None, bool(self.return_layernorm_output)))
        return (block._replace(gathers_norm_output=bool(self.return_layernorm_output_gathered)),)
