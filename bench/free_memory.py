"""Makes free memory equally quick to use for every contender.

A virtual machine may hand pages back to its host a few seconds after they are freed. The next
process to touch them then waits for the host, and runs several times slower than one that happens
to follow a process which has just exited.
"""

import mmap
import subprocess
import sys

HUGE_PAGE_BYTES = 2 << 20


def warm(size: int) -> None:
    """Touches this much memory and frees it again."""
    # In another process, since this one's peak would count towards that of every later child.
    subprocess.run([sys.executable, "-I", __file__, str(size)], check=True)


def touch(size: int) -> None:
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, size, HUGE_PAGE_BYTES):
            memory[offset] = 1


if __name__ == "__main__":
    touch(int(sys.argv[1]))
