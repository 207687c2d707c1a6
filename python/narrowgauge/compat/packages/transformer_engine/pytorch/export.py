"""Export to ONNX."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.export import is_in_onnx_export_mode, onnx_export, te_translation_table

__all__ = ["is_in_onnx_export_mode", "onnx_export", "te_translation_table"]
__getattr__ = missing(__name__)
