"""Finding the images in folders."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from retifuse.images.formats import SUFFIXES, sniff_format

OVERLAY_SUFFIXES = HEATMAP_SUFFIX, STREAMS_SUFFIX = ".heatmap.png", ".streams.png"
_CLUTTER = {
    *"__macosx thumbs.db desktop.ini dicomdir @eadir __pycache__ lost+found $recycle.bin".split(),
    "system volume information",
}


@dataclass
class Found:
    images: list[Path] = field(default_factory=list)
    passed_over: int = 0


def is_clutter(name: str) -> bool:
    return (
        name.startswith((".", "~$"))
        or name.casefold() in _CLUTTER
        or name.endswith(OVERLAY_SUFFIXES)
    )


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(e.path) for e in entries if e.is_dir() and not is_clutter(e.name))


def find_images(folder: Path) -> Found:
    """Every file named or built like an image, at any depth, in name order. Links are followed."""
    found = Found()
    found.images += map(Path, walk_images(folder, found))
    return found


def walk_images(folder: Path, found: Found, ancestors: Collection[Path] = ()) -> Iterator[str]:
    """The same paths one by one. `found` only counts the files that are passed over."""
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return
    try:
        with os.scandir(folder) as listing:
            # A name cannot hold a null, so it marks folders and leaves the order as it is.
            names = sorted(entry.name + "\0" * entry.is_dir() for entry in listing)
    except OSError:
        yield str(folder)  # so that it gets a row that says why
        return
    for name in names:
        path = folder / name.rstrip("\0")
        if is_clutter(path.name):
            found.passed_over += 1
        elif name.endswith("\0"):
            yield from walk_images(path, found, {*ancestors, real})
        elif path.suffix.casefold() in SUFFIXES or (path.is_file() and _built_like_image(path)):
            yield str(path)
        else:
            found.passed_over += 1


def _built_like_image(path: Path) -> bool:
    try:
        return sniff_format(path) is not None
    except OSError:
        return True  # it may be one, so it gets a row that says why it could not be read
