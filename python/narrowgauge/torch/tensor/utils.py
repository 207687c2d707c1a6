"""What a sharded optimizer needs to keep quantized weights in step with its master weights."""

from collections.abc import Sequence
from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge._specs.tensor import PartialAmaxPass, PartialCastPass, Shard, amax_count
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._module import DTYPES
from narrowgauge.torch._plans import Description
from narrowgauge.torch.tensor import formats
from narrowgauge.torch.tensor.quantized_tensor import QuantizedTensor
from narrowgauge.torch.tensor.quantizers import NativeQuantizer

__all__ = ["cast_master_weights_to_fp8", "post_all_gather_processing", "replace_raw_data"]

_OP = "cast_master_weights_to_fp8"


def _native_parts(op: str, name: str, tensor: object) -> tuple[formats.NativeStorage, NativeQuantizer, torch.Tensor]:
    """Its storage, its quantizer and its rowwise codes."""
    codes, quantizer = (tensor._codes, tensor._quantizer) if isinstance(tensor, QuantizedTensor) else (None, None)
    if not (isinstance(codes, formats.NativeStorage) and isinstance(quantizer, NativeQuantizer)):
        raise TypeError(
            f"{op}: {name} is a {type(tensor).__name__}. Pass a Float8Tensor, Float8BlockwiseQTensor, MXFP8Tensor or "
            "NVFP4Tensor, such as a weight made under quantized_model_init."
        )
    if codes._rowwise_data is None:
        raise ValueError(f"{op}: {name} has no rowwise codes. Call its update_usage(rowwise_usage=True).")
    return codes, quantizer, codes._rowwise_data


class _Cast:
    """One weight's part in a call."""

    def __init__(self, index: int, weight: Any, master: Any, start: Any, fragment: Any) -> None:
        self.weight = weight
        self.codes, quantizer, data = _native_parts(_OP, f"model_weights[{index}]", weight)
        self.spec = quantizer._spec()
        self.scale, self.amax = quantizer._state(weight.device)
        if master is None:
            master, start, fragment = torch.empty(0, dtype=torch.float32, device=weight.device), 0, None
        if not isinstance(master, torch.Tensor) or master.dtype not in DTYPES or master.device != weight.device:
            found = f"{master.dtype} on {master.device}" if isinstance(master, torch.Tensor) else repr(master)
            raise ValueError(
                f"{_OP}: master_weights[{index}] is {found}. Pass an FP32, FP16 or BF16 tensor on {weight.device}, or "
                "None if this rank has no part of it."
            )
        self.master = master.detach().reshape(-1)
        self.start = _arguments.count(_OP, f"start_offsets[{index}]", start)
        self.amax_count = amax_count(self.spec, *self.codes._matrix_shape)

        per_byte = 2 if self.spec.scaling == "nvfp4" else 1
        self.bytes = data.view(-1)[self.start // per_byte :][: len(self.master) // per_byte]
        if fragment is not None:
            fits = isinstance(fragment, torch.Tensor) and fragment.dtype == torch.uint8 and fragment.is_contiguous()
            if not fits or (fragment.numel(), fragment.device) != (len(self.bytes), weight.device):
                raise ValueError(
                    f"{_OP}: fsdp_shard_model_weights[{index}] is {_arguments.show(fragment)}. Pass "
                    f"{len(self.bytes)} contiguous uint8 on {weight.device}, for the codes of its shard."
                )
            self.bytes = fragment.view(-1)

    def _describe(self, amax: torch.Tensor) -> tuple[Description, Shard]:
        description = Description(_OP)
        values, dtype = description.add("a master weight", self.master), formats.dtype_name(self.weight.dtype)
        scale, amaxes = description.add_optional("scale", self.scale), description.add("amax", amax)
        return description, Shard(values, self.start, *self.codes._matrix_shape, dtype, self.spec, scale, amaxes)

    def measure(self, amax: torch.Tensor) -> None:
        if self.amax is not None:
            amax.copy_(self.amax.view(1))
        description, shard = self._describe(amax)
        formats.run(description, PartialAmaxPass(shard))

    def write(self, amax: torch.Tensor) -> None:
        description, shard = self._describe(amax)
        codes, scale_inv = (
            description.add("codes", self.bytes),
            description.add("scale_inv", self.weight._rowwise_scale_inv),
        )
        scale = description.add_optional("scale", self.codes._scale)
        formats.run(description, PartialCastPass(shard, codes, scale_inv, scale))
        for record in (self.amax, self.codes._amax_rowwise):
            if record is not None:
                record.view(1).copy_(amax[:1])
        torch.autograd.graph.increment_version([self.weight, *self.codes._tensors().values()])


@not_compiled
def cast_master_weights_to_fp8(
    model_weights: Sequence[QuantizedTensor],
    master_weights: Sequence[torch.Tensor | None],
    start_offsets: Sequence[int | None],
    group: Any,
    fsdp_shard_model_weights: Sequence[torch.Tensor | None] | None = None,
    manual_post_all_gather_processing: bool = False,
) -> None:
    """Quantizes this rank's range of each weight, with the scales of the whole weight. All ranks of `group` call it.

    A master weight holds the flattened weight's elements from its offset on, or is None. Each rank gets all scales
    and its own codes, and the caller then gathers `_rowwise_data`. The result has the bits of quantizing the whole
    master weight, rounded to the weight's dtype. `group=None` is all ranks, if there are several.

    Codes go to `fsdp_shard_model_weights` if that is given. Columnwise codes are dropped, unless the caller promises
    by `manual_post_all_gather_processing` to renew them.
    """
    fragments = [None] * len(model_weights) if fsdp_shard_model_weights is None else fsdp_shard_model_weights
    others = {"master_weights": master_weights, "start_offsets": start_offsets, "fsdp_shard_model_weights": fragments}
    for name, items in others.items():
        if len(items) != len(model_weights):
            raise ValueError(
                f"{_OP}: {name} has {len(items)} items. Pass one for each of {len(model_weights)} weights."
            )
    casts = [_Cast(index, *row) for index, row in enumerate(zip(model_weights, *others.values(), strict=True))]
    if not casts:
        return
    if len(devices := {str(cast.weight.device) for cast in casts}) > 1:
        raise ValueError(f"{_OP}: model_weights are on {sorted(devices)}. Make one call for each device.")

    counts = [cast.amax_count for cast in casts]
    packed = torch.empty(sum(counts), dtype=torch.float32, device=casts[0].weight.device)
    amaxes = packed.split(counts)
    for cast, amax in zip(casts, amaxes, strict=True):
        cast.measure(amax)  # This checks the shard, so nothing is written unless all are sound.
    if group is not None or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        # Magnitudes compare as their bits do, and a maximum of integers cannot lose a NaN.
        torch.distributed.all_reduce(packed.view(torch.int32), torch.distributed.ReduceOp.MAX, group)
    for cast, amax in zip(casts, amaxes, strict=True):
        cast.write(amax)
        if not manual_post_all_gather_processing:
            cast.codes.update_usage(columnwise_usage=False)


@not_compiled
def post_all_gather_processing(model_weights: QuantizedTensor | Sequence[QuantizedTensor]) -> None:
    """Renews, from the gathered rowwise codes, the columnwise ones of the weights that keep both."""
    weights = [model_weights] if isinstance(model_weights, torch.Tensor) else model_weights
    op = "post_all_gather_processing"
    for codes, quantizer, _ in [_native_parts(op, f"model_weights[{i}]", weight) for i, weight in enumerate(weights)]:
        if codes._columnwise_data is not None:
            codes._make("columnwise")
        codes.update_usage(columnwise_usage=quantizer.columnwise_usage)


def replace_raw_data(tensor: QuantizedTensor, new_raw_data: torch.Tensor) -> None:
    """Moves the rowwise codes into `new_raw_data`, such as a part of the buffer that ranks gather into."""
    codes, _, data = _native_parts("replace_raw_data", "tensor", tensor)
    new = new_raw_data
    fits = isinstance(new, torch.Tensor) and new.is_contiguous() and new.numel() == data.numel()
    if not fits or (new.dtype, new.device) != (data.dtype, data.device):
        raise ValueError(
            f"replace_raw_data: new_raw_data is {_arguments.show(new)}. Pass {data.numel()} contiguous uint8 on "
            f"{data.device}."
        )
    codes._rowwise_data = new.view(data.shape).copy_(data)
