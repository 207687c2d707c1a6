"""What the `NVTE_*` variables mean for the layers. docs/migrating.md has the table."""

import logging

from narrowgauge.compat._environment import attention_precision, flag, number


def on_import() -> None:
    if flag("DEBUG") and number("DEBUG_LEVEL"):
        logger = logging.getLogger("narrowgauge")
        logger.setLevel(logging.INFO)
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())


def keeps_attention_wide() -> bool:
    """Whether attention is to overlook a recipe's `fp8_dpa` and `fp8_mha`."""
    return attention_precision() == "F16"


def has_fp8_attention_backward() -> bool:
    return flag("FP8_DPA_BWD", True)


def rounds_norm_factor() -> bool:
    return flag("ZERO_CENTERED_GAMMA_IN_WTYPE")


def sm_margins() -> dict[str, int]:
    phases = {"forward": "FWD", "backward": "BWD", "inference": "INF"}
    return {phase: number(f"{stem}_LAYERNORM_SM_MARGIN") for phase, stem in phases.items()}
