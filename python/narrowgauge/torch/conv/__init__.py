"""Depthwise convolutions and the Hyena mixers. They are public as members of `narrowgauge.torch`."""
