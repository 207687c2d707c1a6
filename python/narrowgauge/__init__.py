"""FP8 training and inference for Transformers. The layers are in `narrowgauge.torch`."""

__version__ = "0.1.0"
__all__ = ["limit_device"]


def limit_device(compute_capability: tuple[int, int] | None = None, shared_memory: int | None = None) -> None:
    """Caps what dispatch sees of every GPU, so that one can run the paths of a lesser one.

    `shared_memory` is the bytes that a block may use. None lifts a cap. An A100 is `((8, 0), 163 << 10)`, and
    an RTX 4090 `((8, 9), 99 << 10)`.
    """
    from narrowgauge import _native

    match compute_capability:
        case None:
            capability = 0
        case (int(major), int(minor)):
            capability = 10 * major + minor
        case _:
            raise TypeError(f"limit_device: compute_capability is {compute_capability!r}. Pass a pair such as (8, 0).")
    _native.library.limit_device(capability, shared_memory or 0)
    _native.plans.clear()
    _native.outdate_descriptions()
