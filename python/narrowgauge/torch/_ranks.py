"""Carries the messages of a native pass (src/ops/collective) over torch.distributed."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.dlpack import from_dlpack

from narrowgauge._plans import Callback
from narrowgauge._specs.parallel import Ranks
from narrowgauge.torch import _symmetric
from narrowgauge.torch._compiler import constant_in_graph

# A smaller group has nothing to tell, and its passes are those of one process.
LEAST_RANKS = 2


def check_group(op: str, name: str, group: Any) -> None:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"{op}: {name} is of type {type(group).__name__}. Pass a ProcessGroup that this rank belongs to."
        )


def group_or_world(op: str, name: str, group: Any) -> Any:
    """For an argument whose None stands for all ranks. The result is None in a process that is alone."""
    check_group(op, name, group)
    return dist.group.WORLD if group is None and dist.is_available() and dist.is_initialized() else group


def all_gather(whole: torch.Tensor, part: torch.Tensor, group: Any, async_op: bool = False) -> Any:
    """By the name that this PyTorch prefers: 2.13 and 2.14 warn of the older one."""
    run = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return run(whole, part, group=group, async_op=async_op)


def reduce_scatter(part: torch.Tensor, terms: torch.Tensor, group: Any, async_op: bool = False) -> Any:
    """A sum, named like `all_gather`."""
    run = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return run(part, terms, group=group, async_op=async_op)


class _Exchange:
    """Messages between pairs of ranks. With `staged`, a GPU's go through the host's memory, where gloo needs them."""

    def __init__(self, given: Any, result: Any, staged: bool) -> None:
        self.given, self.result = (None if vector is None else from_dlpack(vector) for vector in (given, result))
        self._destination = None
        self._works: list[Any] = []
        if staged and self.given is not None:
            self.given = self.given.cpu()
        if staged and self.result is not None and not self.result.is_cpu:
            self._destination, self.result = self.result, torch.empty_like(self.result, device="cpu")

    def all_to_all(self, group: Any) -> "_Exchange":
        self._works = [dist.all_to_all_single(self.result, self.given, group=group, async_op=True)]
        return self

    def send_receive(self, group: Any, to: int, source: int) -> "_Exchange":
        """As one batch, in which NCCL's send cannot hold up the receive."""
        sides = (dist.irecv, self.result, source), (dist.isend, self.given, to)
        self._works = dist.batch_isend_irecv(
            [dist.P2POp(op, vector, group=group, group_peer=peer) for op, vector, peer in sides if vector is not None]
        )
        return self

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        if self._destination is not None and self.result is not None:
            self._destination.copy_(self.result)


class _Carrier:
    """Plans outlive modules, and must not keep a destroyed group's communicator alive."""

    def __init__(self, group: Any, outer: Any = None, symmetric: str | None = None) -> None:
        self._group = weakref.ref(group)
        self._outer: _Carrier | None = None if outer is None else _Carrier(outer)
        self._travelling: dict[int, list[Any]] = {}  # One vector may be on its way to several ranks.
        self._is_nccl = "nccl" in dist.get_backend_config(group)
        self._has_compared = False
        self._symmetric = symmetric

    @property
    def group(self) -> Any:
        if (group := self._group()) is None:
            raise RuntimeError("narrowgauge: a layer's process group has been destroyed. Give it another.")
        return group

    def start(self, collective: str, given: Any, result: Any, root: int, source: int, key: int | None) -> None:
        options = {"group": self.group, "async_op": key is not None}
        work: Any
        with torch.inference_mode(False):  # A back end's own threads write to them.
            out: Any = None if collective in ("all_to_all", "send_receive") else from_dlpack(result)
            if collective == "sum" and self._symmetric and _symmetric.serves(self._is_nccl, out):
                return _symmetric.all_reduce(self._symmetric, out, self.group)
            if collective == "all_to_all":
                work = _Exchange(given, result, not self._is_nccl).all_to_all(self.group)
            elif collective == "send_receive":
                work = _Exchange(given, result, not self._is_nccl).send_receive(self.group, root, source)
            elif collective == "all_gather":
                work = all_gather(out, from_dlpack(given), **options)
            elif collective == "reduce_scatter":
                work = reduce_scatter(out, from_dlpack(given), **options)
            elif collective == "broadcast":
                work = dist.broadcast(out, group_src=root, **options)
            elif collective == "reduce":
                work = dist.reduce(out, group_dst=root, **options)
            else:
                work = dist.all_reduce(out, dist.ReduceOp.MAX if collective == "max" else dist.ReduceOp.SUM, **options)
        if key is not None:
            self._travelling.setdefault(key, []).append(work)

    def wait(self, key: int) -> None:
        for work in self._travelling.pop(key, ()):
            work.wait()

    def compare(self, op: str, name: str, gpu: int, shape: Sequence[int]) -> None:
        # A comparison makes the host wait, as gloo does in any case. NCCL's groups pay for it once.
        if self._has_compared and self._is_nccl:
            return
        sizes = [*shape]
        device = torch.device("cpu") if gpu < 0 else torch.device("cuda", gpu)
        with torch.inference_mode(False):
            everyone = torch.tensor([sizes[0], torch.Size(sizes[1:]).numel()], dtype=torch.int64, device=device)
            for group in (self.group, *([self._outer.group] if self._outer else ())):
                own, everyone = everyone, everyone.new_empty(len(everyone) * group.size())
                all_gather(everyone, own, group=group)
        firsts, rests = everyone.view(-1, 2).T.tolist()
        if len({*firsts}) > 1 or len({*rests}) > 1:
            raise ValueError(
                f"{op}: {name} has shape {sizes} here, but on the {len(firsts)} ranks its first axis has sizes "
                f"{firsts} and the others have {rests} elements. Pad the whole so that it divides among the ranks."
            )
        self._has_compared = True


_Steps = tuple[Callback, Callback, Callback]
_steps: weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Any, dict[str | None, _Steps]]] = (
    weakref.WeakKeyDictionary()
)


@constant_in_graph
def _steps_of(group: Any, outer: Any, symmetric: str | None = None) -> _Steps:
    """A group always has the same ones, so its modules share their plans."""
    known = _steps.setdefault(group, weakref.WeakKeyDictionary()).setdefault(group if outer is None else outer, {})
    if symmetric not in known:
        carrier = _Carrier(group, outer, symmetric)
        known[symmetric] = Callback(carrier.start), Callback(carrier.wait), Callback(carrier.compare)
    return known[symmetric]


def ranks_of(group: Any, outer: Any = None, symmetric: str | None = None) -> Ranks | None:
    """None where there is nothing to communicate. Shapes are also compared with those of the groups across `outer`.

    `symmetric` is the `symmetric_ar_type` of its sums.
    """
    if group is None or group.size() < LEAST_RANKS:
        return None
    return Ranks(group.size(), group.rank(), *_steps_of(group, outer, symmetric))


def compare_across(groups: Sequence[Any], op: str, name: str, device: torch.device, shape: Sequence[int]) -> None:
    """Takes part in the comparison of a pass that this rank will not run. `groups` are those of `ranks_of`."""
    compare = _steps_of(groups[0], groups[1] if len(groups) > 1 else None)[2]
    compare.function(op, name, -1 if device.type == "cpu" else device.index, shape)
