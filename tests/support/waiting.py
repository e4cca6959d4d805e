"""Waits for a state that no event announces."""

import time

PATIENCE = 60  # Seconds. Only a fault should ever use them up.


def eventually(observe, accept=bool):
    """Polls `observe` until `accept` holds of what it returns, and returns that."""
    deadline, pause = time.monotonic() + PATIENCE, 0.002
    while not accept(seen := observe()):
        assert time.monotonic() < deadline, f"gave up waiting; last saw: {seen}"
        time.sleep(pause)
        pause = min(0.05, pause * 1.5)
    return seen
