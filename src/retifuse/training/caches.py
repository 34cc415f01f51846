"""Arrays on disk, for data that need not fit in memory."""

import math
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap
from numpy.typing import DTypeLike

from retifuse.errors import RetifuseError
from retifuse.files import replacing


@contextmanager
def mapped_array(path: Path, dtype: DTypeLike, shape: tuple[int, ...]) -> Iterator[list[np.memmap]]:
    """The array comes in a list, so that it can be unmapped: Windows cannot rename it before."""
    with replacing(path) as scratch:
        scratch.unlink(missing_ok=True)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > shutil.disk_usage(path.parent).free:
            raise RetifuseError(
                f"A cache needs {math.ceil(size / 1e6):,} MB in {path.parent}. "
                "Free some space, or put the run on another disk."
            )
        cache = [open_memmap(scratch, "w+", dtype, shape)]
        try:
            _reserve(scratch)
            yield cache
        finally:
            cache.pop().flush()


def _reserve(path: Path) -> None:
    """Allocate the file now. On a full disk, writing to a mapped file kills the process."""
    if sys.platform == "linux":
        with path.open("rb+") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
