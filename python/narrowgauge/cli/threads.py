"""How a subcommand's CPU threads wait."""

import os
import sys


def share_cores() -> None:
    """OpenMP's spinning threads slow a model many times over when another program wants a core.

    It reads this setting once, as torch loads.
    """
    if "torch" not in sys.modules:
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
