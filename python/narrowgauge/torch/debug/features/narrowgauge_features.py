"""nvdlfw-inspect runs every file in this folder when it is initialized."""

from narrowgauge.torch.debug import _nvdlfw

_nvdlfw.register()
