"""Real processes in one group on loopback, which serve test after test."""

import datetime
import faulthandler
import gc
import importlib.util
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

# The time that a rank waits in a collective, and that the others get to finish once one has failed.
_PATIENCE = datetime.timedelta(seconds=120)
_GRACE_SECONDS = 3
_PRELOADED = [
    "matplotlib.figure",
    "pytest",
    "scipy.signal",
    "torch._dynamo",
    *(f"torch.distributed.{name}" for name in ("checkpoint", "fsdp", "pipelining")),
]
# These may look for a GPU as they load, and a fork of a process that has found one cannot use it.
_PRELOADED_WITHOUT_A_GPU = ["narrowgauge.torch", "torch._dynamo.backends.debugging", "torch._inductor.compile_fx"]


def forks():
    """Makes processes that are forks of one server, so that PyTorch is imported once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED + ([] if torch.cuda.is_available() else _PRELOADED_WITHOUT_A_GPU))
    # The server does not inherit sys.path, and must find the same copy of the package.
    ours = Path(importlib.util.find_spec("narrowgauge").origin).parents[1]
    path = os.pathsep.join(filter(None, [str(ours), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        forkserver.ensure_running()
    return context


def _serve(connection, rank, size, store, cap, backend):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size))
    faulthandler.enable()
    gc.freeze()  # A collection then skips all that has been imported.
    torch.set_num_threads(1)
    if cap:
        import narrowgauge

        narrowgauge.limit_device(*cap)
    dist.init_process_group(backend, f"file://{store}", _PATIENCE, size, rank)
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            function, arguments, keywords = pickle.loads(request)
            torch.manual_seed(0)
            reply = pickle.dumps((True, function(*arguments, **keywords)))
        except BaseException:  # pytest's failures are no Exceptions.
            reply = pickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(reply)


def afresh(function, /, *arguments, **keywords):
    """Amax reduction takes in every living module, and when those of earlier tests die is up to the collector."""
    from narrowgauge.torch import _amax_reduction

    _amax_reduction._modules.clear()
    _amax_reduction._rosters.clear()
    return function(*arguments, **keywords)


class Ranks:
    """`size` processes. They start on first use, and again after a failure, which may leave a collective half done."""

    def __init__(self, size, cap=(), backend="gloo"):
        self.size, self._cap, self._backend = size, cap, backend
        self._processes, self._connections, self._folder = [], [], None

    def __call__(self, function, *arguments, **keywords):
        """What `function`, which a module must define at its top level, returns on each rank."""
        if not self._processes:
            self._start()
        try:
            request = pickle.dumps((function, arguments, keywords))
            for connection in self._connections:
                connection.send_bytes(request)
            return self._collect()
        except BaseException:
            self.stop()
            raise

    def _start(self):
        context = forks()
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = theirs, rank, self.size, f"{self._folder.name}/store", self._cap, self._backend
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._connections.append(ours)

    def _collect(self):
        waiting = {connection: rank for rank, connection in enumerate(self._connections)}
        results, failures, deadline = {}, [], None
        while waiting and (ready := wait(waiting, deadline and max(0, deadline - time.monotonic()))):
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    passed, results[rank] = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    passed, results[rank] = False, "The process died."
                if not passed:
                    failures.append(f"Rank {rank}:\n{results[rank]}")
                    deadline = deadline or time.monotonic() + _GRACE_SECONDS
        assert not failures, "\n".join(failures)
        return [results[rank] for rank in range(self.size)]

    def stop(self):
        for process, connection in zip(self._processes, self._connections, strict=True):
            connection.close()
            process.kill()
            process.join()
        if self._folder:
            self._folder.cleanup()
        self._processes, self._connections, self._folder = [], [], None
