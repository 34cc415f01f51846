"""Shrinking and encoding pictures for display."""

import base64
import io

from PIL import Image

from retifuse.images.pixels import resize
from retifuse.images.scan import Pixels


def at_most(pixels: Pixels, side: int) -> Pixels:
    """Shrink the picture so that its longer side is at most `side`, keeping its shape."""
    height, width = pixels.shape[:2]
    scale = min(1, side / max(height, width))
    return resize(pixels, max(1, round(width * scale)), max(1, round(height * scale)))


def as_data_url(pixels: Pixels, side: int) -> str:
    stream = io.BytesIO()
    Image.fromarray(at_most(pixels, side)).save(stream, "JPEG", quality=90, subsampling=0)
    return data_url("image/jpeg", stream.getvalue())


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
