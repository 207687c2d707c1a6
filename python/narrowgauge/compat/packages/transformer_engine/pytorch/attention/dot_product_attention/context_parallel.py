"""What a data loader needs for context parallelism."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.distributed import pad_thd_sequences_for_cp

__all__ = ["pad_thd_sequences_for_cp"]
__getattr__ = missing(__name__)
