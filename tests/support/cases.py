"""Seeded property tests. A test takes a `Case`, and draws its sizes, types and options from that."""

import functools
import os
import zlib
from unittest import mock

import hypothesis
import torch
from hypothesis import strategies

from support import c_api, scatter
from support.bounds import WIDE

# Around the widths of vectors, blocks and tiles.
EDGES = [1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 136, 255, 256, 257, 511, 513, 1025, 2049]


# The cases of each test. A GPU, which compiles for most, gets a quarter of them.
CASES = int(os.environ.get("NARROWGAUGE_TEST_CASES", "24"))
SETTINGS = {"derandomize": True, "database": None, "deadline": None, "report_multiple_bugs": False}


class Case:
    """`api` scatters each call's tensors, and so does all else in `support` that calls the C API."""

    def __init__(self, data, device):
        self._draw, self.device, self.api = data.draw, device, c_api.Api(device)
        self.seed = self.between(0, 2**16)  # Of values and layouts. With 0, tensors lie as the test made them.

    def between(self, least, most):
        return self._draw(strategies.integers(least, most))

    def pick(self, options):
        return self._draw(strategies.sampled_from(list(options)))

    def flag(self):
        return self.between(0, 1)

    def maybe(self, value):
        return value if self.flag() else None

    def size(self, most, least=0):
        """An edge, or any size, or seldom the least."""
        kind = self.pick(["edge"] * 5 + ["any"] * 6 + ["least"])
        edges = [edge for edge in EDGES if least <= edge <= most]
        if kind == "least":
            return least
        return self.pick(edges) if kind == "edge" and edges else self.between(max(least, 1), most)

    def leading(self, most=140):
        """The sizes of all axes but the last, of which there may be none."""
        rank = self.pick([1, 1, 2, 3, 0])
        return [self.size(most if rank == 1 else 12 if rank == 2 else 5) for _ in range(rank)]

    def dtype(self, dtypes=WIDE):
        """A GPU compiles kernels for each, so it gets FP32 and BF16 alone."""
        return self.pick(d for d in dtypes if self.device == "cpu" or d in (torch.float32, torch.bfloat16))

    def scattered(self, function):
        return scatter.scattered(function, self.seed)


def for_all(test):
    def run(device):
        @hypothesis.seed(zlib.crc32(test.__name__.encode()))
        @hypothesis.settings(
            max_examples=CASES if device == "cpu" else CASES // 4,
            suppress_health_check=list(hypothesis.HealthCheck),
            **SETTINGS,
        )
        @hypothesis.given(strategies.data())
        def holds(data):
            case = Case(data, device)
            torch.manual_seed(case.seed)
            mirror = functools.partial(scatter.ScatteredMirror, seed=case.seed) if case.seed else c_api.Mirror
            with mock.patch.object(c_api, "Mirror", mirror):
                test(case)

        holds()

    run.__doc__ = test.__doc__
    return run
