"""Makes `narrowgauge.torch.recipe` another name of `narrowgauge.recipe`."""

import sys

from narrowgauge import recipe

sys.modules[__name__] = recipe
