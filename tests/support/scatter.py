"""Gives each tensor of a call a layout of its own: axes in any order, gaps, an odd address, reversed axes."""

import random
import re
from dataclasses import dataclass

import numpy as np
import torch

from support import c_api
from support.bounds import bits
from support.c_api import Mirror
from support.layouts import GUARD, POISON

# The arguments whose layout the headers prescribe, and how a refusal of another reads.
_PRESCRIBED = re.compile(
    r": (?:mean|inverse_deviation|log_sum_exp|offset_shares|statistics|records|row_id_map|counts|max_logit|scale"
    r"|amax_history|block_amax|codes|part_log_sum_exp|\S*random_state|the random state)"
    r" has shape (?P<shape>\[.*?\]) and strides .* Pass a contiguous"
    r"|\.columnwise has strides|swizzle_scales: out "
)


@dataclass
class Layout:
    """In elements."""

    strides: list[int]
    first: int
    room: int

    @classmethod
    def drawn(cls, shape, draw, reversible):
        """Most stay close to dense, since the fast paths' conditions are what can be wrong by one."""
        order = list(reversed(range(len(shape))))
        if draw.random() < 0.4:
            kept = draw.randrange(2)
            order[kept:] = draw.sample(order[kept:], len(order[kept:]))
        strides, step = [0] * len(shape), draw.choice([1] * 6 + [2, 3])
        for axis in order:
            strides[axis] = step
            step = step * max(shape[axis], 1) + draw.choice([0, 0, 0, 1, 8, 16])
        first = GUARD + draw.choice([0, 0, 0, 1, 4, 8])
        if reversible and shape and draw.random() < 0.15:
            axis = draw.randrange(len(shape))
            first += max(shape[axis] - 1, 0) * strides[axis]
            strides[axis] *= -1
        return cls(strides, first, step + 2 * GUARD + 8)


class _Moved:
    def __init__(self, tensor, layout, device):
        self.tensor, self.layout, self.is_written = tensor, layout, False
        self.before = np.full(layout.room * tensor.itemsize, POISON, np.uint8)
        self._elements(self.before)[...] = bits(tensor.detach()).numpy()
        self.memory = torch.from_numpy(self.before).to(device, copy=True)

    def _elements(self, memory):
        size = self.tensor.itemsize
        dtype, strides = f"i{size}" if size > 1 else "u1", [stride * size for stride in self.layout.strides]
        return np.ndarray(self.tensor.shape, dtype, memory, self.layout.first * size, strides)

    def describe(self):
        described = c_api.describe(self.tensor, self.memory)
        described.byte_offset = self.layout.first * self.tensor.itemsize
        for axis, stride in enumerate(self.layout.strides):
            described.strides[axis] = stride
        return described

    def bring_back(self, name, storage):
        """Into `storage`, a copy of the tensor's own."""
        after, tensor = self.memory.cpu().numpy(), self.tensor
        if self.is_written:
            own = storage.view(bits(tensor).dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            own.numpy()[...] = self._elements(self.before)[...] = self._elements(after)
        assert np.array_equal(self.before, after), f"ng_{name} wrote outside its outputs, near {self}"

    def __str__(self):
        return f"{self.tensor.dtype} {list(self.tensor.shape)} with {self.layout}"


class ScatteredMirror(Mirror):
    """Takes the place of `Mirror`. The layouts follow from `seed` and the arguments' places."""

    def __init__(self, device, seed):
        super().__init__(device)
        self.seed, self.moved, self.is_left = seed, {}, lambda tensor: False

    def describe(self, tensor):
        described = super().describe(tensor)
        key = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if key not in self.moved:
            draw = random.Random(f"{self.seed} {len(self.moved)}")
            stays = draw.random() < 0.25 or self.is_left(tensor)
            self.moved[key] = None if stays else _Moved(tensor, Layout.drawn(tensor.shape, draw, True), self.device)
        if self.moved[key] is None:
            return described
        self.moved[key].is_written |= getattr(tensor, "is_written", False)
        return self.moved[key].describe()

    def run(self, name, arguments):
        results = self._run_with_what_it_accepts(name, arguments)
        storages = {key: after for key, (_, after) in zip(self.storages, results, strict=True)}
        for moved in filter(None, self.moved.values()):
            if moved.tensor.numel():
                moved.bring_back(name, storages[moved.tensor.untyped_storage().data_ptr()])
            else:
                assert (moved.memory == POISON).all(), f"ng_{name} wrote near {moved}"
        return results

    def _run_with_what_it_accepts(self, name, arguments):
        refused = set()
        while True:
            try:
                return super().run(name, arguments)
            except c_api.ApiError as error:
                match = _PRESCRIBED.search(str(error))
                if not match or match["shape"] in refused:
                    error.add_note("\n".join(map(str, self.moved.values())))
                    raise
                refused.add(match["shape"])
            self.storages, self.moved = {}, {}
            self.is_left = lambda tensor: str([*tensor.shape]) in refused or (None in refused and tensor.itemsize == 1)


def scattered(function, seed):
    """`function` of PyTorch's tensors, with each of those, and each result's gradient, in a layout of its own."""

    def call(*arguments, **keywords):
        draw = random.Random(seed)

        def moved(value):
            if not isinstance(value, torch.Tensor) or draw.random() < 0.25:
                return value
            layout = Layout.drawn(value.shape, draw, False)
            memory = torch.full([layout.room * value.itemsize], POISON, dtype=torch.uint8, device=value.device)
            view = memory.view(value.dtype).as_strided(value.shape, layout.strides, layout.first)
            return view.detach().copy_(value)

        results = function(*map(moved, arguments), **{name: moved(value) for name, value in keywords.items()})
        for result in results if isinstance(results, tuple) else [results]:
            if result.requires_grad:
                result.register_hook(moved)
        return results

    return call if seed else function
