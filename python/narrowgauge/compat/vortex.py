"""Runs Evo 2's runtime, vortex, on narrowgauge's operators. See docs/migrating.md."""

import contextlib
import importlib
import importlib.util
import io
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import torch

import narrowgauge.torch as ng
from narrowgauge import _arguments

__all__ = ["Chunk", "allow_missing_flash_attn", "stream", "swap_operators"]

# Vortex's own threshold. A filter of this many taps or more is in FIR order, and a shorter one in correlation order.
_FIR_ORDER_FROM = 128
_FLASH_KERNELS = "flash_attn_2_cuda"


def allow_missing_flash_attn() -> None:
    """Lets vortex be imported where flash-attn is not installed. Call it first, and set `use_flash_attn` to False.

    Vortex imports flash-attn's kernels even if it never calls them. It gets a placeholder, which no other package sees.
    """
    if importlib.util.find_spec(_FLASH_KERNELS) is None:
        sys.modules[_FLASH_KERNELS] = _NoFlashKernels(_FLASH_KERNELS)
        try:
            importlib.import_module("vortex.ops")
        finally:
            del sys.modules[_FLASH_KERNELS]


class _NoFlashKernels(ModuleType):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"narrowgauge: vortex wants {name} of flash-attn, which is not installed. Set use_flash_attn to False in "
            "the model's configuration, or install it."
        )


def swap_operators(model: Any) -> None:
    """Gives a `vortex.model.model.StripedHyena` narrowgauge's Hyena mixers, in place.

    Its parameters and `state_dict()` stay as they are. A call with a cache then takes any number of tokens, where
    vortex's mixers take one. Without flash-attn, attention to the cache is swapped too, since vortex's would hold every
    score. Swapping a second time changes nothing.
    """
    op = "swap_operators"
    swaps: list[tuple[torch.nn.Module, str, torch.nn.Module]] = []
    for block in _blocks(op, model):
        if _is_a(getattr(block, "filter", None), "HyenaCascade"):
            swaps.append((block, "filter", _Mixer(op, block.filter)))
        mha: Any = getattr(block, "inner_mha_cls", None)
        if mha is not None and _is_a(mha.inner_cross_attn, "CrossAttention"):
            swaps.append((mha, "inner_cross_attn", _Attention(mha)))
    for parent, name, module in swaps:  # Only now, so that a model that is refused is left whole.
        setattr(parent, name, module.train(parent.training))


class Chunk(NamedTuple):
    """The results for the tokens from `start` on. Each tensor is [batch, the chunk's length, ...]."""

    start: int
    logits: torch.Tensor
    embeddings: dict[str, torch.Tensor]


def stream(
    model: Any, tokens: torch.Tensor, *, chunk_size: int = 8192, layer_names: Sequence[str] = ()
) -> Iterator[Chunk]:
    """Runs a swapped model over `tokens`, [batch, length], a chunk at a time and without gradients.

    Each token sees all before it, as in one pass, but only attention's keys and values grow with the length.
    `layer_names` are the modules whose outputs are wanted, such as "blocks.28.mlp.l3".
    """
    op = "stream"
    if any(_is_a(getattr(block, "filter", None), "HyenaCascade") for block in _blocks(op, model)):
        raise ValueError(
            f"{op}: model has vortex's mixers, which cannot continue by chunks. Call swap_operators first."
        )
    if not isinstance(tokens, torch.Tensor) or tokens.dim() != 2 or tokens.is_floating_point():
        raise ValueError(f"{op}: tokens is {_arguments.show(tokens)}. Pass a tensor of integers, [batch, length].")
    if isinstance(layer_names, str):
        raise TypeError(f"{op}: layer_names is {layer_names!r}. Pass a list of names.")
    modules = dict(model.named_modules())
    if unknown := [name for name in layer_names if name not in modules]:
        raise ValueError(f"{op}: layer_names has {unknown[0]!r}. Pass names from model.named_modules().")
    size = _arguments.count(op, "chunk_size", chunk_size, least=1)
    return _chunks(model, tokens, size, {name: modules[name] for name in layer_names})


def _chunks(model: Any, tokens: torch.Tensor, size: int, layers: dict[str, torch.nn.Module]) -> Iterator[Chunk]:
    batch, length = tokens.shape
    with contextlib.redirect_stdout(io.StringIO()):  # It prints its argument.
        caches = model.initialize_inference_params(max_seqlen=length)
    caches["mha"].max_batch_size = batch
    for start in range(0, length, size):
        for cache in caches.values():
            cache.seqlen_offset = start
        chunk = tokens[:, start : start + size].to(model.embedding_layer.weight.device, torch.int64)
        outputs: dict[str, torch.Tensor] = {}
        with torch.inference_mode(), contextlib.ExitStack() as hooks:
            for name, layer in layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(_keep, outputs, name)))
            logits, _ = model(chunk, inference_params_dict=caches)
        if idle := [name for name in layers if name not in outputs]:
            raise ValueError(f"stream: layer_names has {idle[0]!r}, which the model does not call. Pass another.")
        # Vortex pads what it gives to an FP8 projection.
        yield Chunk(start, logits, {name: output[:, : chunk.shape[1]] for name, output in outputs.items()})


def _keep(outputs: dict[str, torch.Tensor], name: str, module: object, arguments: object, output: Any) -> None:
    outputs[name] = output[0] if isinstance(output, tuple) else output


def _is_a(module: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(module).__mro__)


def _blocks(op: str, model: Any) -> Any:
    if not _is_a(model, "StripedHyena"):
        raise TypeError(
            f"{op}: model is of type {type(model).__name__}. Pass vortex's StripedHyena, which is `.model` of an Evo2."
        )
    return model.blocks


class _Mixer(torch.nn.Module):
    """Stands in for a `HyenaCascade`, with the same parameters: short or medium if it has `h`, and otherwise long."""

    short_filter_weight: torch.Tensor
    h: torch.Tensor | None
    D: torch.Tensor | None
    log_poles: torch.Tensor
    residues: torch.Tensor

    def __init__(self, op: str, cascade: Any) -> None:
        super().__init__()
        for option, value, of_evo2 in (
            ("interleave", bool(cascade.config.interleave), True),
            ("column_split_hyena", bool(cascade.column_split_hyena), False),
            ("hyena_flip_x1x2", bool(cascade.hyena_flip_x1x2), False),
            ("short_filter_bias", cascade.short_filter_bias is not None, False),
            ("long_fir_threshold", cascade.long_fir_threshold, None),
        ):
            if value != of_evo2:
                raise NotImplementedError(
                    f"{op}: the model's {option} is {value}, and only Evo 2's {of_evo2} is supported. Nothing was "
                    "swapped, so run it on vortex's operators."
                )
        self.layer_idx: int = cascade.layer_idx
        parameters = dict(cascade.named_parameters(recurse=False))
        for name, parameter in parameters.items():
            self.register_parameter(name, parameter)
        for name in {"h", "D"} - parameters.keys():
            self.register_parameter(name, None)

    def forward(
        self, u: torch.Tensor, inference_params: Any = None, padding_mask: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, Any]:
        """From [batch, length, 3 * hidden] to [batch, length, hidden]. The kernels read and write that layout."""
        x, projection = u.mT, self.short_filter_weight[:, 0]
        if padding_mask is not None:
            if inference_params is not None:
                raise ValueError("vortex mixer: padding_mask is given with inference_params. Pass only one of them.")
            # Vortex zeroes padding both before and after the projection's filter, so that runs apart.
            ids = padding_mask.bool().int() - 1
            x = ng.causal_conv1d(x, projection, tap_order="correlation", seq_idx=ids.expand(u.shape[:2]))
            projection = projection.new_ones(1, 1)
        mix = self._scan if self.h is None else self._convolve
        return mix(x, projection, inference_params).mT, inference_params

    def _scan(self, x: torch.Tensor, projection: torch.Tensor, cache: Any) -> torch.Tensor:
        tensors, layer = (x, projection, self.log_poles[..., 0], self.residues, self.D), self.layer_idx
        if cache is None:
            return ng.modal_mixer(*tensors, tap_order="correlation")
        state = (cache.fir_state_dict[layer], cache.state_dict[layer]) if layer in cache.fir_state_dict else None
        y, state = ng.modal_mixer(*tensors, tap_order="correlation", initial_state=state, return_state=True)
        cache.fir_state_dict[layer], cache.state_dict[layer] = state
        return y

    def _convolve(self, x: torch.Tensor, projection: torch.Tensor, cache: Any) -> torch.Tensor:
        assert self.h is not None
        h, layer = self.h[:, 0], self.layer_idx
        tensors = x, projection, h.flip(-1) if h.shape[-1] >= _FIR_ORDER_FROM else h, self.D
        if cache is None:
            return ng.b2b_causal_conv1d(*tensors, tap_order="correlation")
        if layer in cache.fir_inner_state_dict:
            raise ValueError(
                "vortex mixer: inference_params were filled before swap_operators, and hold another kind of state. "
                "Run the prompt again with new ones."
            )
        y: torch.Tensor
        y, cache.fir_state_dict[layer] = ng.b2b_causal_conv1d(
            *tensors, tap_order="correlation", initial_state=cache.fir_state_dict.get(layer), return_state=True
        )
        return y


class _Attention(torch.nn.Module):
    """Stands in for the `CrossAttention` of an `MHA`, in memory that is linear in the length."""

    def __init__(self, mha: Any) -> None:
        super().__init__()
        self.attention = ng.DotProductAttention(
            mha.num_heads,
            mha.head_dim,
            num_gqa_groups=mha.num_heads_kv,
            attention_dropout=mha.inner_cross_attn.drop.p,
            qkv_format="bshd",
            attn_mask_type="causal_bottom_right" if mha.inner_cross_attn.causal else "no_mask",
            softmax_scale=mha.inner_cross_attn.softmax_scale,
        )

    def forward(self, q: torch.Tensor, kv: torch.Tensor, key_padding_mask: torch.Tensor | None = None) -> torch.Tensor:
        """`q` and the result are [batch, queries, heads, size], and `kv` is [batch, keys, 2, heads, size]."""
        _arguments.refuse("vortex attention", key_padding_mask=key_padding_mask)
        merged: torch.Tensor = self.attention(q, kv[:, :, 0], kv[:, :, 1])
        return merged.view(q.shape)
