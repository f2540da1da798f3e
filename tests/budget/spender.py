"""Spends the budget in a file until it is empty: `spender.py PATH SHARE [KILL_AT]`.

It prints a line for each release that it gets. It kills itself at the KILL_AT-th sync to disk.
"""

import contextlib
import itertools
import os
import signal
import sys

import numpy as np
from budget import small


def main(path, share, kill_at="0"):
    budget, calls, sync = small.budget(path=path), itertools.count(1), os.fsync

    def fsync(descriptor):
        if next(calls) == int(kill_at):
            os.kill(os.getpid(), signal.SIGKILL)
        sync(descriptor)

    os.fsync = fsync
    print("ready", flush=True)
    sys.stdin.read()
    with contextlib.suppress(ValueError):
        while True:
            print(budget.mean(np.ones(small.SIZE), bounds=(0, 1), share=float(share)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
