import sys
import threading
import time

from narrowgauge._threads import unless_synchronizing


def test_calls_the_function_when_no_thread_synchronizes():
    assert unless_synchronizing(divmod, (7, 2)) == (3, 1)


def test_never_calls_it_while_one_does():
    """Like PyTorch's, this `synchronize` gives up the interpreter's lock, and the function looks for it."""
    inside, done = [], threading.Event()

    def synchronize():
        inside.append(True)
        time.sleep(1e-5)
        inside.pop()

    def loop():
        while not done.wait(1e-5):
            synchronize()

    interval = sys.getswitchinterval()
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
        sys.setswitchinterval(interval)
    assert seen == {False, "[]"}
