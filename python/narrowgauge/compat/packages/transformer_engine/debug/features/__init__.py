"""This folder is what `nvdlfw_inspect.api.initialize` takes as `feature_dirs`. It runs every file here."""

from narrowgauge.compat._missing import missing

__getattr__ = missing(__name__)
