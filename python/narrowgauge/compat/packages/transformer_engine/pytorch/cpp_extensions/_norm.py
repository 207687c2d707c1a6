"""The norm that Megatron's inference layers call."""

from typing import Any, cast

import torch

from narrowgauge import _arguments, _specs
from narrowgauge.torch._call import Call
from narrowgauge.torch._module import DTYPES
from narrowgauge.torch._plans import require_tensor
from narrowgauge.torch.tensor import QuantizedTensor, Quantizer
from narrowgauge.torch.tensor.formats import dtype_name

from ..constants import TE_DType_To_Torch

_OP = "rmsnorm_fwd"


@torch.no_grad()
def rmsnorm_fwd(
    input: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    ln_out: torch.Tensor | None,
    quantizer: Quantizer | None,
    otype: Any,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> tuple[torch.Tensor, None, None]:
    """The output, and None for the statistics: they only serve `rmsnorm_bwd`, which is not offered."""
    dtype = TE_DType_To_Torch.get(otype, otype)
    _arguments.choose(_OP, "otype", dtype, DTYPES)
    call = Call(_OP, "input", input)
    if ln_out is not None:
        _check_destination(ln_out, input, dtype, quantizer)
    eps, margin = _arguments.number(_OP, "eps", eps, least=0), _arguments.count(_OP, "sm_margin", sm_margin)
    norm = _specs.Norm(True, call.add("weight", weight), None, eps, bool(zero_centered_gamma))
    output = call(_specs.NormPass(0, norm, dtype_name(dtype), margin, margin))
    if quantizer is not None:
        return quantizer.quantize(output, out=cast(QuantizedTensor | None, ln_out)), None, None
    return output if ln_out is None else ln_out.copy_(output), None, None


def _check_destination(ln_out: torch.Tensor, x: torch.Tensor, dtype: torch.dtype, quantizer: Quantizer | None) -> None:
    require_tensor(_OP, "ln_out", ln_out)
    if (ln_out.shape, ln_out.dtype, ln_out.device) != (x.shape, dtype, x.device):
        raise ValueError(
            f"{_OP}: ln_out is {ln_out.dtype} of shape {list(ln_out.shape)} on {ln_out.device}. Pass {dtype} of shape "
            f"{list(x.shape)} on {x.device}, or None."
        )
    if isinstance(ln_out, QuantizedTensor) != (quantizer is not None):
        raise TypeError(
            f"{_OP}: ln_out is a {type(ln_out).__name__}, but quantizer is {quantizer!r}. Pass one that the quantizer "
            "made, or a plain one with no quantizer."
        )
