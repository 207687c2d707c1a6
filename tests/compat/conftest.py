from narrowgauge import compat

compat.enable()
