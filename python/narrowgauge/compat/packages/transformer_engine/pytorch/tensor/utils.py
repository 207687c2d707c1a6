"""What a sharded optimizer needs to keep quantized weights in step with its master weights."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.tensor.utils import cast_master_weights_to_fp8, post_all_gather_processing, replace_raw_data

__all__ = ["cast_master_weights_to_fp8", "post_all_gather_processing", "replace_raw_data"]
__getattr__ = missing(__name__)
