"""Rotary position embeddings."""

from collections.abc import Callable, Sequence
from typing import Self

import torch

from narrowgauge import _arguments, _attention, _specs
from narrowgauge.torch._call import Call
from narrowgauge.torch._module import resolve_device

__all__ = ["RotaryPositionEmbedding", "apply_fused_qkv_rotary_pos_emb", "apply_rotary_pos_emb"]


class RotaryPositionEmbedding(torch.nn.Module):
    """Makes the table of angles that the attention layers take as `rotary_pos_emb`.

    The first `int(dim * rotary_percent)` channels of each head rotate. If `seq_len_interpolation_factor` and
    `pretrained_max_position_embeddings` are both given, positions are divided by that factor, or by more if the
    sequence needs it to fit the pretrained length.
    """

    inv_freq: torch.Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        op = "RotaryPositionEmbedding"
        channels = int(_arguments.count(op, "dim", dim) * _arguments.probability(op, "rotary_percent", rotary_percent))
        if (seq_len_interpolation_factor is None) != (pretrained_max_position_embeddings is None):
            raise ValueError(
                f"{op}: seq_len_interpolation_factor is {seq_len_interpolation_factor} and "
                f"pretrained_max_position_embeddings is {pretrained_max_position_embeddings}. Pass both or neither."
            )
        if seq_len_interpolation_factor is not None:
            _arguments.number(op, "seq_len_interpolation_factor", seq_len_interpolation_factor, least=1e-6)
            _arguments.count(op, "pretrained_max_position_embeddings", pretrained_max_position_embeddings, least=1)
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base = _arguments.number(op, "rotary_base", rotary_base, least=1)
        self.interleaved = interleaved
        self._channels = channels
        self.register_buffer("inv_freq", self._frequencies(resolve_device(None)))

    def _frequencies(self, device: torch.device) -> torch.Tensor:
        exponents = torch.arange(0, self._channels, 2, dtype=torch.float32, device=device) / self._channels
        return torch.pow(self.rotary_base, exponents).reciprocal()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Follows a model to another device, but not to 16 bits, where far positions would be radians off."""
        moved = fn(self.inv_freq)
        self.inv_freq = moved if moved.dtype == self.inv_freq.dtype else self.inv_freq.to(moved.device)
        return self

    def reset_parameters(self) -> None:
        """Computes `inv_freq` again, as is needed after `to_empty()`."""
        self.inv_freq = self._frequencies(resolve_device(None) if self.inv_freq.is_meta else self.inv_freq.device)

    def forward(self, max_seq_len: int, offset: int = 0) -> torch.Tensor:
        """FP32 angles, [max_seq_len, 1, 1, channels], for the positions from `offset` on."""
        length = _arguments.count("RotaryPositionEmbedding", "max_seq_len", max_seq_len)
        if not isinstance(offset, torch.Tensor):
            _arguments.number("RotaryPositionEmbedding", "offset", offset)
        positions = torch.arange(length, dtype=torch.float32, device=self.inv_freq.device) + offset
        if self.seq_len_interpolation_factor is not None and self.pretrained_max_position_embeddings is not None:
            positions *= 1 / max(self.seq_len_interpolation_factor, length / self.pretrained_max_position_embeddings)
        angles = positions[:, None] * self.inv_freq.float()
        paired = angles.repeat_interleave(2, dim=1) if self.interleaved else angles.repeat(1, 2)
        return paired[:, None, None, :]


def apply_rotary_pos_emb(
    t: torch.Tensor,
    freqs: torch.Tensor,
    tensor_format: str = "sbhd",
    start_positions: torch.Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> torch.Tensor:
    """Rotates the heads of `t` by the angles `freqs`, in FP32. One kernel serves both values of `fused`.

    `start_positions` shifts each sequence. With "thd", positions restart at each of `cu_seqlens`, which are the
    padded offsets if there is padding. With `cp_size` ranks, `t` holds chunk `cp_rank` of the `2 * cp_size` of each
    sequence, and its mirror image. A position that `freqs` lacks raises on the CPU; a GPU is not waited for, so
    there the token's rotated channels are NaN.
    """
    call = Call("apply_rotary_pos_emb", "t", t)
    positions = _attention.describe_positions(call, t, tensor_format, start_positions, cu_seqlens, cp_size, cp_rank)
    rope = _specs.Rope(call.add("freqs", freqs), None, bool(interleaved), tensor_format == "sbhd", positions)
    return call(_specs.RopePass(0, rope))


def apply_fused_qkv_rotary_pos_emb(
    qkv: torch.Tensor,
    q_freqs: torch.Tensor,
    k_freqs: torch.Tensor,
    qkv_split_arg_list: Sequence[int],
    tensor_format: str = "sbhd",
    start_positions: torch.Tensor | None = None,
    interleaved: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Splits `qkv` into contiguous queries, keys and values, and rotates the first two, in one trip through memory.

    The last two axes of `qkv` are the key heads and each one's group of channels. `qkv_split_arg_list` says how
    many of those are its queries, its key and its value. The other options are those of `apply_rotary_pos_emb`.
    """
    op = "apply_fused_qkv_rotary_pos_emb"
    if not isinstance(qkv_split_arg_list, Sequence) or len(qkv_split_arg_list) != 3:
        raise ValueError(f"{op}: qkv_split_arg_list is {_arguments.show(qkv_split_arg_list)}. Pass three sizes.")
    split = [_arguments.count(op, "a size in qkv_split_arg_list", size) for size in qkv_split_arg_list]
    call = Call(op, "qkv", qkv)
    positions = _attention.describe_positions(call, qkv, tensor_format, start_positions, cu_seqlens, cp_size, cp_rank)
    angles = call.add("q_freqs", q_freqs), call.add("k_freqs", k_freqs)
    rope = _specs.Rope(*angles, bool(interleaved), tensor_format == "sbhd", positions)
    query, key, value = call.results(_specs.QkvRopePass(0, rope, *split))
    return query, key, value
