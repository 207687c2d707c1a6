import operator
import select
import subprocess
import sys
import threading
import time
from itertools import starmap

import pytest

from narrowgauge._threads import unless_synchronizing

PAUSE = select.select, [], [], [], 1e-5  # From Python 3.13 on, time.sleep runs audit hooks.


def test_calls_the_function_when_no_thread_synchronizes():
    assert unless_synchronizing(divmod, (7, 2)) == (3, 1)


def look_while_a_thread_synchronizes():
    """Like PyTorch's, this `synchronize` makes one native call, which gives up the interpreter's lock."""
    inside, done = [], threading.Event()

    def synchronize():
        list(starmap(operator.call, [(inside.append, True), PAUSE, (inside.pop,)]))

    def loop():
        while not done.wait(1e-5):
            synchronize()

    sys.setswitchinterval(1e-6)
    thread = threading.Thread(target=loop)
    thread.start()
    try:
        seen, deadline = set(), time.monotonic() + 0.5
        while time.monotonic() < deadline or len(seen) < 2:
            seen.add(unless_synchronizing(repr, (inside,)))
    finally:
        done.set()
        thread.join()
    assert seen == {False, "[]"}


@pytest.mark.parametrize(
    "hook", ["", "sys.addaudithook(lambda *_: operator.call(*test['PAUSE']))"], ids=["plain", "audited"]
)
def test_never_calls_it_while_one_does(hook):
    """In a process of its own, since an audit hook cannot be removed."""
    lines = ["import operator, runpy, sys", f"sys.path = {sys.path}", f"test = runpy.run_path({__file__!r})", hook]
    program = "\n".join([*lines, "test['look_while_a_thread_synchronizes']()"])
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
