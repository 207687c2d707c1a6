"""The variables with which Transformer Engine's users choose attention's kernels."""

from narrowgauge.compat import _environment


def is_repeatable() -> bool:
    return not _environment.flag("ALLOW_NONDETERMINISTIC_ALGO", True)


def backend() -> str:
    """Transformer Engine's fused attention is cuDNN's. Under JAX and Paddle it has no other switch."""
    return "fastest" if _environment.flag("FUSED_ATTN", True) else "tiled"


def pytorch_backend() -> str:
    """Here flash and unfused attention can be switched off too. Our own kernel stands for both."""
    if _environment.flag("FLASH_ATTN", True) or _environment.flag("UNFUSED_ATTN", True):
        return backend()
    if backend() == "tiled":
        raise ValueError(
            "DotProductAttention: NVTE_FLASH_ATTN, NVTE_FUSED_ATTN and NVTE_UNFUSED_ATTN are all 0, which leaves no "
            "back end. Set one to 1."
        )
    return "cudnn"
