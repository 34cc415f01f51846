"""Finding the images in folders."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from retifuse.images.formats import SUFFIXES, sniff_format
from retifuse.images.heidelberg_xml import listed_pictures

HEATMAP_SUFFIX, STREAMS_SUFFIX, LESIONS_SUFFIX = ".heatmap.png", ".streams.png", ".lesions.png"
OVERLAY_SUFFIXES = (HEATMAP_SUFFIX, STREAMS_SUFFIX, LESIONS_SUFFIX)
_CLUTTER = {
    *"__macosx thumbs.db desktop.ini dicomdir @eadir __pycache__ lost+found $recycle.bin".split(),
    *("system volume information", "lockfile"),
}


@dataclass
class Found:
    images: list[Path] = field(default_factory=list)
    passed_over: Counter[str] = field(default_factory=Counter)  # by extension, or "hidden"


def is_clutter(name: str) -> bool:
    return (
        name.startswith((".", "~$"))
        or name.casefold() in _CLUTTER
        or name.endswith(OVERLAY_SUFFIXES)
    )


def unwanted_paths(paths: Collection[str]) -> list[str]:
    """Return the paths that `find_images` would skip by name. They are relative, with `/`."""
    outlined = _outlined(paths)
    return [
        path
        for path in paths
        if any(map(is_clutter, path.split("/")[1:] or [path])) or _is_lesion_map(path, outlined)
    ]


def may_be_image(content: Path, name: str) -> bool:
    """Return whether a file with this content and name counts as an image or a DICOM stub."""
    suffix = Path(name).suffix.casefold()
    is_bare = not suffix or suffix[1:].isdigit()
    return suffix in SUFFIXES or bool(_format(content)) or (is_bare and _is_stub(content))


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(e.path) for e in entries if _is_folder(e) and not is_clutter(e.name))


def find_images(folder: Path) -> Found:
    """Find every image by its extension or content, at any depth, sorted. Links are followed."""
    found = Found()
    found.images += map(Path, walk_images(folder, found))
    return found


def walk_images(folder: Path, found: Found) -> Iterator[str]:
    """Yield the same paths one by one, and count the skipped files in `found`."""
    # Folders may be nested deeper than Python can recurse, so a stack holds them and their inodes.
    stack: list[tuple[Path, int, Iterator[Path | str]]] = []
    item: Path | str | None = folder
    while item is not None or stack:
        if item is None:
            stack.pop()
        elif isinstance(item, str):
            yield item
        else:
            inode = _inode(item)
            suspects = [above for above, other, _ in stack if other == inode]
            if not any(os.path.realpath(item) == os.path.realpath(above) for above in suspects):
                stack.append((item, inode, _contents(item, found)))  # not a link back up the tree
        item = next(stack[-1][2], None) if stack else None


def _contents(folder: Path, found: Found) -> Iterator[Path | str]:
    """Yield subfolders as paths and images as strings, sorted by name."""
    try:
        with os.scandir(folder) as listing:
            # A name cannot hold a null, so it marks folders and leaves the order as it is.
            names = sorted(entry.name + "\0" * _is_folder(entry) for entry in listing)
    except OSError:
        yield str(folder)  # so that it gets a row that says why
        return
    outlined = _outlined(names)
    exports = [folder / name for name in names if name.casefold().endswith(".xml")]
    listed = {name for path in exports if _format(path) == "xml" for name in listed_pictures(path)}

    @cache
    def holds_dicom() -> bool:
        return any(_format(folder / name) == "dicom" for name in names if "\0" not in name)

    for name in names:
        path = folder / name.rstrip("\0")
        if name.casefold() in listed:
            continue  # it is read with its XML file
        if is_clutter(path.name) or _is_lesion_map(name, outlined):
            found.passed_over["hidden or system"] += 1
        elif name.endswith("\0"):
            yield path
        elif (
            path.suffix.casefold() in SUFFIXES
            or _format(path)
            or (_is_stub(path) and holds_dicom())
        ):
            yield str(path)
        else:
            found.passed_over[path.suffix.casefold() or "other"] += 1


def _outlined(names: Collection[str]) -> set[str]:
    return {name.removesuffix(LESIONS_SUFFIX) for name in names if name.endswith(LESIONS_SUFFIX)}


def _is_lesion_map(name: str, outlined: Collection[str]) -> bool:
    """Return whether this is `NAME.<class>.png`, written beside `NAME.lesions.png`."""
    stem, _, extension = name.rpartition(".")
    is_original = stem in outlined or name in outlined
    return extension == "png" and stem.rpartition(".")[0] in outlined and not is_original


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads to itself, for example
        return False


def _inode(folder: Path) -> int:
    """Return the folder's inode. Some network drives give all folders the same one."""
    try:
        return folder.stat().st_ino
    except OSError:
        return 0


def _format(path: Path) -> str | None:
    try:
        return sniff_format(path) if path.is_file() else None
    except OSError:
        return "unknown"  # it may be an image, so it gets a row that says why it could not be read


def _is_stub(path: Path) -> bool:
    """Return whether this looks like a DICOM file that was cut off before its signature."""
    is_bare = not path.suffix or path.suffix[1:].isdigit()
    return (
        is_bare
        and path.is_file()
        and path.stat().st_size < 132
        and not any(path.read_bytes()[:128])
    )
