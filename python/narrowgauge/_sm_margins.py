"""How many multiprocessors a norm's kernels leave for other work, where the environment says."""

import os

from narrowgauge import _arguments

VARIABLES = {"forward": "NVTE_FWD_LAYERNORM_SM_MARGIN", "backward": "NVTE_BWD_LAYERNORM_SM_MARGIN"}


def from_environment(op: str, direction: str) -> int:
    text = os.environ.get(VARIABLES[direction], "").strip() or "0"
    return _arguments.count(op, VARIABLES[direction], int(text) if text.isdecimal() else text)
