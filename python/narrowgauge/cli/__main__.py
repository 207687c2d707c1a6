"""`python -m narrowgauge.cli`: the `narrowgauge` command."""

import sys

from narrowgauge.cli import main

if __name__ == "__main__":
    sys.exit(main())
