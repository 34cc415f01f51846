"""From the files, folders, tables and arrays that a user gives, to cases and their sources."""

import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image

from retifuse.datasets.cells import TABLE_SUFFIXES, DataFrame, Table, is_dataframe
from retifuse.datasets.dataset import Case
from retifuse.datasets.from_tables import listed_cases
from retifuse.datasets.header import NoHeaderError
from retifuse.errors import RetifuseError
from retifuse.files import StrPath
from retifuse.images.discovery import Found, walk_images
from retifuse.images.names import PathIdentity, compile_pattern, identify
from retifuse.images.reader import Source
from retifuse.progress import log

Inputs = Source | DataFrame | Iterable[Source | DataFrame]
Named = tuple[Case, Source]


class Sources:
    """The inputs of a job, each with its case. Folders are searched once, at the start.

    Their paths are kept compressed, so that a million files take a few megabytes.
    """

    def __init__(self, inputs: Inputs, name_pattern: str | None = None) -> None:
        is_one = isinstance(inputs, str | os.PathLike | np.ndarray | Image.Image)
        given = [inputs] if is_one or is_dataframe(inputs) else list(cast(Iterable[Source], inputs))
        self._parts: list[Named | bytes] = []
        self._count, self._pattern = 0, compile_pattern(name_pattern) if name_pattern else None
        for index, source in enumerate(given):
            if is_dataframe(source):
                self._add_table(Table(Path("DataFrame"), source))
            elif not isinstance(source, str | os.PathLike):
                self._add((Case(name=f"<image {index}>"), cast(Source, source)), 1)
            elif os.path.isdir(source):
                self._add_folder(Path(source))
            else:
                self._add_file(source, is_alone=len(given) == 1)
        if given and not self._count:
            names = ", ".join("DataFrame" if is_dataframe(item) else str(item) for item in given)
            raise RetifuseError(f"No images in {names}. Name image files, a folder or a table.")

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
        if not self._pattern:
            return Case(name=path)
        return Case(name=path, has_name_pattern=True, **identify(path, self._pattern)._asdict())

    def _add(self, part: Named | bytes, count: int) -> None:
        self._parts.append(part)
        self._count += count

    def _add_file(self, source: StrPath, *, is_alone: bool) -> None:
        """Add an image or a table. Notes or an unrelated table among images get an `error` row."""
        path = Path(source)
        if (suffix := path.suffix.casefold()) in TABLE_SUFFIXES and os.path.isfile(path):
            try:
                return self._add_table(Table(path))
            except NoHeaderError:
                if is_alone and suffix != ".txt":
                    raise
        return self._add((self._case(os.fspath(source)), source), 1)

    def _add_table(self, table: Table) -> None:
        """Add a table's images. The name pattern fills the values that a row leaves empty."""
        for case in listed_cases(table):
            named = self._case(case.name)
            known = {key: getattr(case, key) or getattr(named, key) for key in PathIdentity._fields}
            self._add(
                (replace(case, has_name_pattern=named.has_name_pattern, **known), case.name), 1
            )

    def _add_folder(self, folder: Path) -> None:
        found = Found()
        paths = walk_images(folder, found)
        while chunk := list(islice(paths, 1000)):
            self._add(zlib.compress(os.fsencode("\0".join(chunk))), len(chunk))
        if found.passed_over:
            kinds = ", ".join(f"{n} {kind}" for kind, n in found.passed_over.most_common(6))
            total = found.passed_over.total()
            log.info("%s: skipped %d hidden or other files (%s)", folder, total, kinds)
