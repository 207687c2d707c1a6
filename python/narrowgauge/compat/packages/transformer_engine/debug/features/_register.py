"""Gives nvdlfw-inspect the features, from LogTensorStats to FakeQuant, each time that it is initialized."""

from narrowgauge.torch.debug import _nvdlfw

_nvdlfw.register()
