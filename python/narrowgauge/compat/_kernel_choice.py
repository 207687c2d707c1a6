"""The variables with which Transformer Engine's users choose attention's kernels."""

from narrowgauge.compat import _environment


def is_repeatable() -> bool:
    return not _environment.flag("ALLOW_NONDETERMINISTIC_ALGO", True)


def backend() -> str:
    """Transformer Engine's fused attention is cuDNN's. Under JAX and Paddle it has no other switch."""
    return "fastest" if _environment.flag("FUSED_ATTN", True) else "tiled"
