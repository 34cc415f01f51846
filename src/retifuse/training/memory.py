"""Using memory well, and saying so when there is too little."""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from retifuse.errors import RetifuseError

_AMPLE_MEMORY = 20 * 10**9
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


@contextmanager
def managing_memory() -> Iterator[None]:
    try:
        with _reusing_freed_memory():
            yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA's allocator has an exception of its own.
        is_lack = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (is_lack or re.search("out of memory|allocate memory|not enough mem", str(error))):
            raise
        raise RetifuseError(
            "Training ran out of memory. Close other programs and repeat the command, or start "
            "anew with a smaller batch, as in --set training.batch_size=8."
        ) from error


@contextmanager
def _reusing_freed_memory() -> Iterator[None]:
    """Make glibc keep freed memory. Otherwise each step gets its tensors anew from the kernel.

    This is faster but raises the peak, so it is not done on machines with little memory.
    """
    if (
        sys.platform != "linux"
        or platform.libc_ver()[0] != "glibc"
        or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < _AMPLE_MEMORY
    ):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 * 1024)
        libc.malloc_trim(0)
