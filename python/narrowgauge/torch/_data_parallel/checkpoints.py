"""Saves training on one layout of ranks and resumes it on another, through torch.distributed.checkpoint.

A folder holds numbered checkpoints in PyTorch's format, and a file that names the one that is whole. A save writes the
next number, and only then replaces that file.
"""

import contextlib
import importlib
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from narrowgauge import _arguments, _files
from narrowgauge._formats import DISTRIBUTED_CHECKPOINT
from narrowgauge.torch import _amax_reduction

_LATEST = "latest"
_NUMBERED = re.compile(r"checkpoint-(\d+)")
_Result = TypeVar("_Result")


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    extra: Mapping[str, Any] | None = None,
    process_group: "dist.ProcessGroup | None" = None,
) -> None:
    """Every rank of `process_group`, by default all, calls it. It also works in a process that is alone.

    `extra` holds whatever else is to be resumed, such as the step, and must be the same on every rank. The folder's
    earlier checkpoint is removed once this one is whole, and stays if a rank fails or is killed before that.
    """
    from narrowgauge.torch._data_parallel.entries import Training

    op, root, dcp = "save_checkpoint", Path(folder), _pytorchs()
    if not isinstance(extra, Mapping | None):
        raise TypeError(f"{op}: extra is {_arguments.show(extra)}. Pass a dictionary.")
    _amax_reduction.update_all_gradient_scales(process_group)
    entries = _on_all_ranks(lambda: Training(op, model, optimizer).entries(), process_group)
    entries |= {"version": DISTRIBUTED_CHECKPOINT.version, "extra": dict(extra or {})}
    place = _on_first_rank(lambda: _next_place(root), process_group)
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    with _as_ordinary_errors(op, root):
        dcp.save(entries, storage_writer=dcp.FileSystemWriter(place), planner=planner, **_ranks(process_group))
    _on_first_rank(lambda: _commit(place), process_group)


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    process_group: "dist.ProcessGroup | None" = None,
) -> dict[str, Any]:
    """Loads what `save_checkpoint` wrote, on any layout, and returns its `extra`. Every rank calls it.

    PyTorch's format is made of pickles, so load only checkpoints that you trust.
    """
    from narrowgauge.torch._data_parallel.entries import Training

    op, root, dcp = "load_checkpoint", Path(folder), _pytorchs()
    place = _on_first_rank(lambda: _latest(op, root), process_group)

    def read(entries: dict[str, Any]) -> None:
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        with _as_ordinary_errors(op, root):
            dcp.load(entries, storage_reader=dcp.FileSystemReader(place), planner=planner, **_ranks(process_group))

    def prepare() -> tuple[Training, Any]:
        with _as_ordinary_errors(op, root):
            stored = dcp.FileSystemReader(place).read_metadata().state_dict_metadata
        training = Training(op, model, optimizer)
        for fault in training.faults(stored):
            raise ValueError(f"{op}: {fault}")
        return training, stored

    read(stamp := {"version": None})  # First, since a later version may have any other entries.
    DISTRIBUTED_CHECKPOINT.check(stamp["version"], f"{op}: the checkpoint's version")
    training, stored = _on_all_ranks(prepare, process_group)
    read(header := {"extra": None})
    if not isinstance(header["extra"], dict):
        raise ValueError(f"{op}: the checkpoint's extra is {_arguments.show(header['extra'])}. Restore it from a copy.")
    _on_all_ranks(lambda: training.load(stored, read), process_group)
    return header["extra"]


def _pytorchs() -> Any:
    return importlib.import_module("torch.distributed.checkpoint")


def _is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized())


def _ranks(group: Any) -> dict[str, Any]:
    return {"process_group": group, "no_dist": _is_alone()}


def _gathered(work: Callable[[], Any], group: Any, shares_result: bool) -> tuple[Any, list[Any]]:
    """This rank's result, and those that the ranks share. One rank's error is raised on all, so that none waits."""
    if _is_alone():
        return (result := work()), [result]
    result = error = None
    try:
        result = work()
    except Exception as caught:
        error = caught
    outcomes: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(outcomes, (error, result if shares_result else None), group)
    for failure in (error, *(failure for failure, _ in outcomes)):
        if failure is not None:
            raise failure
    return result, [shared for _, shared in outcomes]


def _on_all_ranks(work: Callable[[], _Result], group: Any) -> _Result:
    result: _Result = _gathered(work, group, False)[0]
    return result


def _on_first_rank(work: Callable[[], _Result], group: Any) -> _Result:
    result: _Result = _gathered(work if _is_alone() or dist.get_rank(group) == 0 else lambda: None, group, True)[1][0]
    return result


@contextlib.contextmanager
def _as_ordinary_errors(op: str, root: Path) -> Iterator[None]:
    """PyTorch's is no Exception, and holds every rank's traceback."""
    from torch.distributed.checkpoint.api import CheckpointException

    remedy = "Any earlier checkpoint there is unchanged" if op.startswith("save") else "Restore it from a copy"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except (CheckpointException, Exception) as error:
        cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
        raise RuntimeError(f"{op}: it failed in {root} ({type(cause).__name__}: {cause}). {remedy}.") from error


def _numbered(root: Path) -> dict[int, Path]:
    return {int(match[1]): path for path in root.iterdir() if (match := _NUMBERED.fullmatch(path.name))}


def _next_place(root: Path) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    place = root / f"checkpoint-{max(_numbered(root), default=0) + 1}"
    place.mkdir()
    return place


def _commit(place: Path) -> None:
    root = place.parent
    _files.sync_folder(place)
    _files.write_atomically(root / _LATEST, f"{place.name}\n".encode())
    for other in _numbered(root).values():
        if other != place:
            shutil.rmtree(other, ignore_errors=True)


def _latest(op: str, root: Path) -> Path:
    name = (root / _LATEST).read_text(errors="replace").strip() if (root / _LATEST).is_file() else ""
    if not _NUMBERED.fullmatch(name):
        raise FileNotFoundError(f"{op}: {root} holds no whole checkpoint. Pass a folder that save_checkpoint wrote.")
    return root / name
