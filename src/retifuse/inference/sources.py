"""From what a user gives to cases and their sources."""

import os
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image

from retifuse.datasets.dataset import Case
from retifuse.errors import RetifuseError
from retifuse.images.discovery import Found, walk_images
from retifuse.images.names import compile_pattern, identify
from retifuse.images.reader import Source
from retifuse.progress import log

Named = tuple[Case, Source]


class Sources:
    """Each source with its case. Folders are walked once, at the start.

    Their paths are kept compressed, so that a million files take a few megabytes.
    """

    def __init__(self, inputs: Source | Iterable[Source], name_pattern: str | None = None) -> None:
        is_one = isinstance(inputs, str | os.PathLike | np.ndarray | Image.Image)
        given = cast(list[Source], [inputs] if is_one else list(cast(Iterable[Source], inputs)))
        self._parts: list[Named | bytes] = []
        self._count, self._pattern = 0, compile_pattern(name_pattern) if name_pattern else None
        for index, source in enumerate(given):
            if not isinstance(source, str | os.PathLike):
                self._add((Case(name=f"<image {index}>"), source), 1)
            elif os.path.isdir(source):
                self._add_folder(Path(source))
            else:
                self._add((self._case(os.fspath(source)), source), 1)
        if given and not self._count:
            folders = ", ".join(map(str, given))
            raise RetifuseError(f"No images in {folders}. Name image files, or a folder of them.")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Named]:
        for part in self._parts:
            if isinstance(part, bytes):
                yield from (
                    (self._case(path), path)
                    for path in os.fsdecode(zlib.decompress(part)).split("\0")
                )
            else:
                yield part

    def _case(self, path: str) -> Case:
        return (
            Case(name=path, **identify(path, self._pattern)._asdict())
            if self._pattern
            else Case(name=path)
        )

    def _add(self, part: Named | bytes, count: int) -> None:
        self._parts.append(part)
        self._count += count

    def _add_folder(self, folder: Path) -> None:
        found = Found()
        paths = walk_images(folder, found)
        while some := list(islice(paths, 1000)):
            self._add(zlib.compress(os.fsencode("\0".join(some))), len(some))
        if found.passed_over:
            kinds = ", ".join(f"{n} {kind}" for kind, n in found.passed_over.most_common(6))
            total = found.passed_over.total()
            log.info("%s: passed over %d hidden or other files (%s)", folder, total, kinds)
