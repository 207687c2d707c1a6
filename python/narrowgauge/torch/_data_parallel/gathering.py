"""FSDP2's all-gather of a weight that is kept quantized.

A rank keeps its rows as plain values, which initializers, optimizers and checkpoints read and write as any others.
Before a gather it quantizes them with the scales of the whole weight, so the gathered codes are those of one process.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from narrowgauge._specs.tensor import PartialAmaxPass, PartialCastPass, Shard, amax_count, block_length
from narrowgauge.torch._data_parallel.layouts import local
from narrowgauge.torch._plans import Description
from narrowgauge.torch.tensor import QuantizedTensor, formats
from narrowgauge.torch.tensor.quantizers import NativeQuantizer

_OP = "fully_shard"
Tensors = Sequence[torch.Tensor]


class Gathering:
    """That of one weight. `groups` are those of tensor parallelism, which share its tensor's scale if it has one.

    The weight's amaxes are a vector: that of the tensor, and then those of its blocks, row by row. The ranks reduce the
    ones that they share. A rank that has blocks to itself sends their amaxes with its codes.
    """

    def __init__(self, quantizer: NativeQuantizer, groups: Sequence[dist.ProcessGroup]) -> None:
        self._quantizer, self._spec, self._groups = quantizer, quantizer._spec(), groups
        self._shared: torch.Tensor | None = None  # The first amaxes, as the last forward pass reduced them.
        self._scale_layouts: dict[str, tuple[torch.Size, torch.dtype]] = {}

    def has_codes(self, rows: torch.Tensor, shape: torch.Size, ranks: int) -> bool:
        """FSDP wants a byte an element from a rank that is short of rows, and NVFP4 is cast in whole blocks."""
        packs = self._spec.scaling != "nvfp4" or (shape[0] % ranks == 0 and shape[1] % block_length(self._spec) == 0)
        return rows.shape[1] == shape[1] and packs and not self._spec.stochastic

    def send(self, rows: torch.Tensor, mesh: Any, shape: torch.Size, dtype: torch.dtype) -> Tensors:
        spec, ranks, rank = self._spec, mesh.size(), mesh.get_local_rank()
        height = -(-shape[0] // ranks)
        amax = torch.empty(amax_count(spec, *shape), dtype=torch.float32, device=rows.device)
        values, start = rows.reshape(-1), min(rank * height, shape[0]) * shape[1]
        description, shard = self._describe(values, start, shape, dtype, amax)
        formats.run(description, PartialAmaxPass(shard))

        owns_blocks = ranks > 1 and shape[0] % (ranks * (block_length(spec) if spec.square else 1)) == 0
        tensor_scales = int(spec.scaling in ("current", "nvfp4"))
        shared = amax[:tensor_scales] if owns_blocks else amax
        if self._shared is None or torch._C._current_graph_task_id() == -1:
            _reduce(shared, [mesh.get_group()])
            _reduce(amax[:tensor_scales], self._groups)
            self._shared = shared.clone()
        else:  # The weight has not changed since its forward pass.
            shared.copy_(self._shared)

        allocate = torch.empty if len(rows) == height else torch.zeros
        width = shape[1] // 2 if spec.scaling == "nvfp4" else shape[1]
        codes = allocate(height, width, dtype=torch.uint8, device=rows.device)
        self._cast(values, start, shape, dtype, amax, codes[: len(rows)], self._new_scales(shape, rows.device))
        if not owns_blocks or len(amax) == 1:
            return (codes,)
        return codes, amax[1:].view(ranks, -1)[rank].to(dtype)  # They are magnitudes of values of this dtype.

    def new_weight(self, codes: torch.Tensor, shape: torch.Size, dtype: torch.dtype) -> QuantizedTensor:
        """One whose codes are the gathered ones, and whose scales are still to be written."""
        storage = self._quantizer._storage_class(self._spec, shape)
        vars(storage).update(self._new_scales(shape, codes.device), _rowwise_data=codes[: shape[0]])
        quantizer = self._quantizer.copy()
        quantizer.set_usage(rowwise=True, columnwise=False)
        return quantizer._tensor_class(storage, quantizer, shape, dtype, codes.device)

    def write_scales(self, weight: QuantizedTensor, block_amaxes: Tensors) -> None:
        assert self._shared is not None, "a rank sends before it receives"
        if self._shared.is_cuda:  # FSDP sends and receives on different streams.
            self._shared.record_stream(torch.cuda.current_stream())
        amax = self._shared
        if block_amaxes:
            amax = torch.cat([amax if len(amax) else amax.new_zeros(1), *block_amaxes])
        tensors = weight._codes._tensors()
        # A backward pass has saved these, and must not see a new version.
        tensors["_rowwise_scale_inv"].data.zero_()  # For its padding.
        nothing, no_codes = amax[:0].to(weight.dtype), tensors["_rowwise_data"][:0]
        self._cast(nothing, 0, weight.shape, weight.dtype, amax, no_codes, tensors)
        if (record := tensors.get("_amax_rowwise")) is not None:
            record.data.copy_(amax[:1])

    def _new_scales(self, shape: torch.Size, device: torch.device) -> dict[str, torch.Tensor]:
        """A storage's tensors, but for its codes."""
        if not self._scale_layouts:
            quantizer = self._quantizer.copy()
            quantizer.set_usage(rowwise=True, columnwise=False)
            sample = quantizer._encode(torch.zeros((), dtype=torch.bfloat16, device=device).expand(shape))._tensors()
            self._scale_layouts = {name: (t.shape, t.dtype) for name, t in sample.items() if name != "_rowwise_data"}
        layouts = self._scale_layouts.items()
        return {name: torch.zeros(size, dtype=dtype, device=device) for name, (size, dtype) in layouts}

    def _describe(
        self, values: torch.Tensor, start: int, shape: torch.Size, dtype: torch.dtype, amax: torch.Tensor
    ) -> tuple[Description, Shard]:
        description = Description(_OP)
        slot, amaxes = description.add("a weight", values), description.add("amax", amax)
        return description, Shard(slot, start, shape[0], shape[1], formats.dtype_name(dtype), self._spec, None, amaxes)

    def _cast(
        self,
        values: torch.Tensor,
        start: int,
        shape: torch.Size,
        dtype: torch.dtype,
        amax: torch.Tensor,
        codes: torch.Tensor,
        scales: dict[str, torch.Tensor],
    ) -> None:
        """Writes the codes of `values`, and the scales of the whole weight."""
        description, shard = self._describe(values, start, shape, dtype, amax)
        data = description.add("codes", codes.view(-1))
        scale_inv = description.add("scale_inv", scales["_rowwise_scale_inv"])
        scale = description.add_optional("scale", scales.get("_scale"))
        formats.run(description, PartialCastPass(shard, data, scale_inv, scale))


def _reduce(amax: torch.Tensor, groups: Sequence[dist.ProcessGroup]) -> None:
    """Magnitudes compare as their bits do, and a maximum of integers cannot lose a NaN."""
    for group in groups:
        if len(amax) and group.size() > 1:
            dist.all_reduce(amax.view(torch.int32), dist.ReduceOp.MAX, group)


class _Sent(NamedTuple):
    shape: torch.Size
    as_codes: bool


def _keeping_kind(method: Callable[..., torch.Tensor]) -> Any:
    def kept(self: "WeightShard", *arguments: Any, **options: Any) -> "WeightShard":
        return WeightShard.of(method(self, *arguments, **options), self.gathering)

    return kept


class WeightShard(torch.Tensor):
    """A rank's rows: a plain tensor with the two methods that FSDP2 looks for. Operators return plain tensors."""

    gathering: Gathering
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    # Those by which FSDP2 pads, offloads and fetches a shard.
    new_zeros = _keeping_kind(torch.Tensor.new_zeros)
    narrow = _keeping_kind(torch.Tensor.narrow)
    cpu = _keeping_kind(torch.Tensor.cpu)
    pin_memory = _keeping_kind(torch.Tensor.pin_memory)
    to = _keeping_kind(torch.Tensor.to)

    @classmethod
    def of(cls, rows: torch.Tensor, gathering: Gathering) -> Self:
        shard: Self = torch.Tensor._make_subclass(cls, rows.detach())
        shard.gathering = gathering
        return shard

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> "WeightShard":
        return WeightShard.of(self.detach().clone(), self.gathering)

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[Tensors, _Sent]:
        rows, dtype = self.detach(), mp_policy.param_dtype or self.dtype
        if self.gathering.has_codes(rows, outer_size, mesh.size()):
            return self.gathering.send(rows, mesh, outer_size, dtype), _Sent(outer_size, True)
        if rows.shape[1] == outer_size[1] and (missing := -(-outer_size[0] // mesh.size()) - len(rows)):
            rows = torch.nn.functional.pad(rows, (0, 0, 0, missing))
        return (rows.to(dtype),), _Sent(outer_size, False)

    def fsdp_post_all_gather(
        self, all_gather_outputs: Tensors, metadata: _Sent, param_dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        """The first call makes the weight, and lists the memory that FSDP is to free. Later ones get both back."""
        first, *block_amaxes = all_gather_outputs
        if not metadata.as_codes:
            return first, []
        weight = self.gathering.new_weight(first, metadata.shape, param_dtype) if out is None else local(out)
        self.gathering.write_scales(weight, block_amaxes)
        return weight, [weight._rowwise_scale_inv]
