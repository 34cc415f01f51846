"""Finding the file that a table's cell means."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from retifuse.datasets.dataset import parse_split
from retifuse.images.discovery import find_images, subfolders
from retifuse.images.formats import SUFFIXES

Index = dict[str, list[Path]]


class Locator:
    """Takes paths and bare ids, with or without an extension, as Windows or macOS write them."""

    def __init__(self, folders: Sequence[Path], *, search_below: Path | None) -> None:
        self._folders = folders
        self._search_below = search_below
        self._listings: dict[Path, Index] = {}

    def find(self, cell: str, split: str) -> list[Path]:
        """One path if all is well, none if it is missing, several if the cell is ambiguous."""
        relative = cell.replace("\\", "/")
        for folder in self._folders:
            path = folder / relative
            if os.path.isfile(path):  # unlike Path.is_file, never raises on an absurd name
                return [path]
            if matches := self._listing(path.parent).get(_key(path.name)):
                return matches
        if "/" in relative or not self._search_below:
            return []
        matches = self._everything.get(_key(relative), [])
        # Names often restart in each split's folder, where a namesake is another picture.
        has_own_folder = split and split in self._split_folders
        below = len(self._search_below.parts)
        in_split = [path for path in matches if split in map(parse_split, path.parts[below:-1])]
        return in_split if has_own_folder or (split and in_split) else matches

    @cached_property
    def _split_folders(self) -> set[str]:
        folders = subfolders(self._search_below) if self._search_below else []
        return {parse_split(folder.name) for folder in folders}

    def _listing(self, folder: Path) -> Index:
        if folder not in self._listings:
            files = sorted(folder.iterdir()) if os.path.isdir(folder) else []
            self._listings[folder] = _index(f for f in files if f.suffix.casefold() in SUFFIXES)
        return self._listings[folder]

    @cached_property
    def _everything(self) -> Index:
        return _index(find_images(self._search_below).images if self._search_below else [])


def _index(files: Iterable[Path]) -> Index:
    index = defaultdict(list)
    for path in files:
        for key in {_key(path.name), _key(path.stem)}:
            index[key].append(path)
    return index


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
