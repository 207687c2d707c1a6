"""What the `NVTE_*` variables mean for the layers. docs/migrating.md has the table."""

import logging
import os
import warnings

from narrowgauge.compat._environment import flag, number

# Each would change results, by a means that narrowgauge lacks: the values that are followed, and what happens instead.
_UNFOLLOWED = {
    "DPA_FP8_RECIPE": (("F16",), "attention follows the recipe of the enclosing autocast"),
    "FP8_DPA_BWD": (("1",), "attention that is FP8 forward is FP8 backward too"),
    "ZERO_CENTERED_GAMMA_IN_WTYPE": (("0",), "1 + gamma is formed in FP32"),
}


def on_import() -> None:
    for name, (followed, behaviour) in _UNFOLLOWED.items():
        if (value := os.environ.get(f"NVTE_{name}")) and value not in followed:
            warnings.warn(f"narrowgauge: NVTE_{name} is {value}, but {behaviour}. Unset it.", stacklevel=2)
    if flag("DEBUG") and number("DEBUG_LEVEL"):
        logger = logging.getLogger("narrowgauge")
        logger.setLevel(logging.INFO)
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())


def keeps_attention_wide() -> bool:
    """Whether attention is to overlook a recipe's `fp8_dpa` and `fp8_mha`."""
    return os.environ.get("NVTE_DPA_FP8_RECIPE") == "F16"


def sm_margins() -> dict[str, int]:
    phases = {"forward": "FWD", "backward": "BWD", "inference": "INF"}
    return {phase: number(f"{stem}_LAYERNORM_SM_MARGIN") for phase, stem in phases.items()}
