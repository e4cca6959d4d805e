"""Prints "ready", and then the name of each signal that it gets. SIGTERM ends it with status 42."""

import signal
import sys

SIGNALS = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    print("ready", flush=True)
    while (received := signal.sigwait(SIGNALS)) != signal.SIGTERM:
        print(signal.Signals(received).name, flush=True)
    sys.exit(42)
