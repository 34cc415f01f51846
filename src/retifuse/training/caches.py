"""Arrays on disk, for data that need not fit in memory."""

import math
import shutil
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
        # Writing to a mapped file on a full disk would end the process without a word.
        if (size := math.prod(shape) * np.dtype(dtype).itemsize) > shutil.disk_usage(
            path.parent
        ).free:
            raise RetifuseError(
                f"A cache needs {size / 1e9:.1f} GB in {path.parent}. "
                "Free some space, or put the run on another disk."
            )
        cache = [open_memmap(scratch, "w+", dtype, shape)]
        try:
            yield cache
        finally:
            cache.pop().flush()
