"""Waiting for a condition. The limits are generous, because emulation is slow and uneven."""

import time

# What a file under /proc or a cgroup raises before it exists or after it has gone.
NOT_YET = (FileNotFoundError, ProcessLookupError)


def wait_for(condition, what, timeout=90, interval=0.3):
    """Returns the first true value of `condition()`."""
    __tracebackhide__ = True
    return _poll(condition, bool, what, timeout, interval)


def wait_for_value(read, expected, timeout=90, interval=0.3):
    __tracebackhide__ = True
    return _poll(read, lambda value: value == expected, repr(expected), timeout, interval)


def _poll(read, accept, what, timeout, interval):
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        try:
            last = read()
        except NOT_YET as error:
            last = error
        else:
            if accept(last):
                return last
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what}; last saw {last!r}")
        time.sleep(interval)
