"""The largest inputs accepted, checked against a file's header before any pixel is decoded."""

from retifuse.errors import UnreadableImageError

MAX_FILE_BYTES = 2 * 1024**3
MAX_FRAME_PIXELS = 80_000_000
MAX_FRAMES = 2048
MAX_TOTAL_PIXELS = 1_100_000_000  # admits a volume of 1024 x 1024 x 1024
MIN_SIDE = 16


def check_file_size(size: int) -> None:
    if size == 0:
        raise UnreadableImageError("the file is empty; copy or export it again")
    if size > MAX_FILE_BYTES:
        raise UnreadableImageError(
            f"the file has {size:,} bytes and the limit is {MAX_FILE_BYTES:,}; "
            "export one scan per file"
        )


def check_dimensions(width: int, height: int, frames: int = 1) -> None:
    if min(width, height) < MIN_SIDE:
        raise UnreadableImageError(
            f"the picture is {width} x {height} pixels and the limit is at least {MIN_SIDE} "
            "a side; use the full-size export"
        )
    if width * height > MAX_FRAME_PIXELS:
        raise too_many_pixels(f"{width} x {height}")
    if frames > MAX_FRAMES:
        raise UnreadableImageError(
            f"the file has more frames than the limit of {MAX_FRAMES}; export one volume per file"
        )
    if width * height * frames > MAX_TOTAL_PIXELS:
        raise UnreadableImageError(
            f"{frames} frames of {width} x {height} pass the limit of {MAX_TOTAL_PIXELS:,} pixels "
            "in one file; export fewer or smaller frames"
        )


def too_many_pixels(found: str) -> UnreadableImageError:
    return UnreadableImageError(
        f"the picture has {found} pixels and the limit is {MAX_FRAME_PIXELS:,}; export it smaller"
    )
