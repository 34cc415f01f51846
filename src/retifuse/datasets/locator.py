"""Finding the file that a table's cell means."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from retifuse.datasets.dataset import parse_split
from retifuse.images.discovery import find_images, subfolders
from retifuse.images.formats import SUFFIXES
from retifuse.progress import log

Ending = tuple[str, ...]  # the last parts of a path
Index = dict[Ending, list[Path]]


class Locator:
    """Finds files from paths or bare ids, with or without an extension, from any system."""

    def __init__(self, folders: Sequence[Path], cells: Iterable[str]) -> None:
        """Paths may start at any of the `folders`. Names are searched for below the first."""
        self._folders, self._root, self._cells = folders, folders[0], set(cells)
        self._listings: dict[Path, Index] = {}
        self._has_logged_move = False

    def find(self, cell: str, split: str) -> list[Path]:
        """Return the matching files: none if it is missing, several if the cell is ambiguous."""
        written = _with_slashes(cell)
        for folder in self._folders:
            path = folder / written
            if os.path.isfile(path):  # unlike Path.is_file, never raises on an absurd name
                return [path]
            if matches := self._listing(path.parent).get(_parts(path.name)):
                return matches
        if "/" not in written:
            return self._by_name(written, split)
        if any(os.path.isdir((folder / written).parent) for folder in self._folders):
            return []
        matches = self._by_ending(written)
        if len(matches) == 1 and not self._has_logged_move:
            log.info("Files are found by the ends of their paths: %s is %s", cell, matches[0])
            self._has_logged_move = True
        return matches

    def _by_name(self, name: str, split: str) -> list[Path]:
        matches = self._all_files.get(_parts(name)) or self._all_files.get(_as_number(name), [])
        # Names often restart in each split's folder, so an equal name there is another picture.
        has_own_folder = split and split in self._split_folders
        in_split = [path for path in matches if split in map(parse_split, self._below(path)[:-1])]
        return in_split if has_own_folder or (split and in_split) else matches

    def _by_ending(self, written: str) -> list[Path]:
        """Match by the end of the path, for paths from another computer or another folder.

        The matching end must distinguish the cell from all others in the table.
        """
        parts, is_absolute = _parts(written), re.match(r"/|\w+:", written)
        for start in range(len(parts)):
            if self._endings_in_table[parts[start:]] > 1 and start:
                break
            if not (matches := self._all_files.get(parts[start:])):
                continue
            if not start:
                return matches
            if whole := [path for path in matches if len(self._below(path)) == len(parts) - start]:
                return whole
            # If the cell's own folder exists here too, or names a split, this is another file.
            is_another = parts[start - 1] in self._folder_names or parse_split(parts[start - 1])
            return matches if is_absolute and not is_another else []
        return []

    def _below(self, path: Path) -> Ending:
        return path.parts[len(self._root.parts) :]

    def _listing(self, folder: Path) -> Index:
        if folder not in self._listings:
            files = sorted(folder.iterdir()) if os.path.isdir(folder) else []
            images = (file for file in files if file.suffix.casefold() in SUFFIXES)
            self._listings[folder] = _index((file, ()) for file in images)
        return self._listings[folder]

    @cached_property
    def _all_files(self) -> Index:
        images = find_images(self._root).images
        return _index((path, _parts("/".join(self._below(path)[:-1]))) for path in images)

    @cached_property
    def _folder_names(self) -> set[str]:
        return {part for ending in self._all_files for part in ending[:-1]}

    @cached_property
    def _split_folders(self) -> set[str]:
        return {parse_split(folder.name) for folder in subfolders(self._root)}

    @cached_property
    def _endings_in_table(self) -> Counter[Ending]:
        paths = {_parts(_with_slashes(cell)) for cell in self._cells}
        return Counter(parts[start:] for parts in paths for start in range(len(parts)))


def _index(files: Iterable[tuple[Path, Ending]]) -> Index:
    """Index each file, given with its folders, under every ending of its path."""
    index = defaultdict(list)
    for path, folders in files:
        names = {_parts(path.name), _parts(path.stem)}
        endings = {folders[start:] + name for name in names for start in range(len(folders) + 1)}
        for ending in endings | {_as_number(path.stem)} - {()}:
            index[ending].append(path)
    return index


def _with_slashes(cell: str) -> str:
    """Use forward slashes, and remove the quotes that Windows puts around a copied path."""
    return cell.strip('"').replace("\\", "/")


def _parts(path: str) -> Ending:
    return tuple(filter(None, unicodedata.normalize("NFC", path).casefold().split("/")))


def _as_number(name: str) -> Ending:
    """Return one key for `007`, `7` and `7.0`, since a spreadsheet drops leading zeros."""
    return ("", match[1]) if (match := re.fullmatch(r"0*(\d+)([.,]0+)?", name)) else ()
