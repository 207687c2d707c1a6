"""The norm that Megatron's inference layers call."""

from typing import Any

import torch

from narrowgauge import _arguments, _specs
from narrowgauge.torch._call import Call
from narrowgauge.torch._module import DTYPES
from narrowgauge.torch.tensor import Quantizer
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
    _arguments.refuse(_OP, ln_out=ln_out)
    dtype = TE_DType_To_Torch.get(otype, otype)
    _arguments.choose(_OP, "otype", dtype, DTYPES)
    call = Call(_OP, "input", input)
    eps, margin = _arguments.number(_OP, "eps", eps, least=0), _arguments.count(_OP, "sm_margin", sm_margin)
    norm = _specs.Norm(True, call.add("weight", weight), None, eps, bool(zero_centered_gamma))
    output = call(_specs.NormPass(0, norm, dtype_name(dtype), margin, margin))
    return output if quantizer is None else quantizer(output), None, None
