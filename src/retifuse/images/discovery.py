"""Finding the images in folders."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from retifuse.images.formats import SUFFIXES, sniff_format

_CLUTTER = {
    *"__macosx thumbs.db desktop.ini dicomdir @eadir __pycache__ lost+found $recycle.bin".split(),
    "system volume information",
}


@dataclass
class Found:
    images: list[Path] = field(default_factory=list)
    passed_over: int = 0


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.casefold() in _CLUTTER


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(e.path) for e in entries if e.is_dir() and not is_clutter(e.name))


def find_images(folder: Path) -> Found:
    """Every file named or built like an image, at any depth, in name order. Links are followed."""
    found = Found()
    _walk(folder, found, ancestors=())
    return found


def _walk(folder: Path, found: Found, ancestors: Iterable[Path]) -> None:
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError:
        found.images.append(folder)  # so that it gets a row that says why
        return
    for entry in entries:
        path = folder / entry.name
        if is_clutter(entry.name):
            found.passed_over += 1
        elif entry.is_dir():
            _walk(path, found, {*ancestors, real})
        elif path.suffix.casefold() in SUFFIXES or (entry.is_file() and _built_like_image(path)):
            found.images.append(path)
        else:
            found.passed_over += 1


def _built_like_image(path: Path) -> bool:
    try:
        return sniff_format(path) is not None
    except OSError:
        return True  # it may be one, so it gets a row that says why it could not be read
