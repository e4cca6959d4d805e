"""Makes free memory equally quick to use for every contender.

A virtual machine may hand pages back to its host a few seconds after they are freed. The next
process to touch them then waits for the host, and runs several times slower than one that happens
to follow a process which has just exited.
"""

import mmap

HUGE_PAGE_BYTES = 2 << 20


def warm(size: int) -> None:
    """Touches this much memory and frees it again."""
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, size, HUGE_PAGE_BYTES):
            memory[offset] = 1
