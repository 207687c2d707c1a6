"""Shows torch.distributed.checkpoint a rank's part of a tensor, as boxes within the tensor that one process has."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from narrowgauge._delayed_scaling import PREFIX, SLOTS
from narrowgauge.torch import _activations
from narrowgauge.torch._data_parallel.layouts import Layout, Split, expert_group_of, is_dtensor, local
from narrowgauge.torch.attention import MultiheadAttention
from narrowgauge.torch.layernorm_mlp import LayerNormMLP

Segments = Sequence[int]


class Pieces(torch.Tensor):
    """It has the whole's shape. Its pieces, by their offsets, are views of the rank's own tensor."""

    pieces: dict[torch.Size, torch.Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Sequence[int], like: torch.Tensor, pieces: dict[torch.Size, torch.Tensor]) -> Self:
        whole: Self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        whole.pieces = pieces
        return whole

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{func}: this tensor only tells a checkpoint where a rank's values lie.")

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(offsets, piece.shape) for offsets, piece in self.pieces.items()]

    def __create_write_items__(self, fqn: str, _: object) -> list[WriteItem]:
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        return self.pieces[torch.Size(index.offset or ())]


def presented(tensor: Any, split: Split | None, segments: Segments | None) -> torch.Tensor:
    """`tensor` itself, unless a `tp_group` or an `ep_group` shares it out.

    `segments` are the sizes, on one rank, of the stretches along the split axis that are each shared out: a rank has
    its share of the gates and then of the values, say, where one process has all gates first.
    """
    if split is None:
        result: torch.Tensor = tensor
        return result
    own, dim, ranks = local(tensor).detach(), split.dim, split.group.size()
    offsets = [0] * tensor.ndim
    if is_dtensor(tensor):
        offsets = [*compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]]
    pieces, first = {}, 0
    for size in segments or (tensor.shape[dim],):
        begin, end = max(first, offsets[dim]), min(first + size, offsets[dim] + own.shape[dim])
        if begin < end and own.numel():
            place = first * ranks + split.group.rank() * size + begin - first
            at = torch.Size([*offsets[:dim], place, *offsets[dim + 1 :]])
            pieces[at] = own.narrow(dim, begin - offsets[dim], end - begin)
        first += size
    return Pieces(Layout(tensor, split).whole_shape, own, pieces)


def segments_in(module: Any) -> Iterator[tuple[torch.Tensor | None, Segments]]:
    """The parameters of a module, or of its children, whose rows are several matrices."""
    if isinstance(module, LayerNormMLP) and module.activation in _activations.GATED:
        for name in ("fc1_weight", "fc1_bias"):
            yield module._parameters.get(name), [module.get_parameter("fc1_weight").shape[0] // 2] * 2
    if isinstance(module, MultiheadAttention) and module.tp_size > 1 and not module.qkv_weight_interleaved:
        size = module.hidden_size_per_attention_head
        queries, keys = module.num_attention_heads_per_partition * size, module.num_gqa_groups_per_partition * size
        cross = module.attention_type == "cross"
        linear = getattr(module, "key_value" if cross else module._first)
        for name in ("weight", "bias"):  # They have other names if each matrix is a parameter.
            yield linear._parameters.get(name), (keys, keys) if cross else (queries, keys, keys)


def scale_splits_in(module: Any) -> Iterator[tuple[str, Split, Segments]]:
    """By key, delayed scaling's state in a module that has an `ep_group`. Each stage has a run of slots."""
    if (group := expert_group_of(module)) is None:
        return
    for way, slots in SLOTS.items():
        segments = [slots * module.num_gemms] * (module.fp8_meta["num_gemms"] // module.num_gemms)
        yield f"{PREFIX}scale_{way}", Split(group, 0), segments
        yield f"{PREFIX}amax_history_{way}", Split(group, 1), segments
