"""Which part of the original picture a preprocessed one shows."""

from dataclasses import dataclass
from typing import TypeVar, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from retifuse.images.pixels import resize

T = TypeVar("T", np.float32, np.uint8)


@dataclass(frozen=True)
class Window:
    """A region, in fractions of the original's width and height. The default is all of it."""

    left: float = 0
    width: float = 1
    upper_edge: tuple[float, ...] = (0,)  # a polynomial of the position across the window
    height: float = 1

    def top(self, across: NDArray[np.floating]) -> NDArray[np.float64]:
        return np.asarray(np.polyval(self.upper_edge, across))

    def within(self, box: "Window") -> "Window":
        """Convert this window from coordinates inside `box` to those of the whole picture."""
        *shape, offset = (box.height * factor for factor in self.upper_edge)
        edge = (*shape, offset + box.upper_edge[-1])
        left = box.left + self.left * box.width
        return Window(left, self.width * box.width, edge, self.height * box.height)

    def cut_out(self, original: NDArray[np.uint8], width: int, height: int) -> NDArray[np.uint8]:
        """Resample the window's region of `original` to this size."""
        columns, rows = max(1, round(width / self.width)), max(1, round(height / self.height))
        across, down = (
            (np.arange(width) + 0.5) / width,
            (np.arange(height)[:, np.newaxis] + 0.5) / height,
        )
        coordinates = (
            (self.left + across * self.width) * columns,
            (self.top(across) + down * self.height) * rows,
        )
        x, y = (
            np.ascontiguousarray(axis - 0.5, np.float32)
            for axis in np.broadcast_arrays(*coordinates)
        )
        return np.asarray(
            cv2.remap(resize(original, columns, rows), x, y, cv2.INTER_LINEAR), np.uint8
        )

    def put_back(self, values: NDArray[T], width: int, height: int) -> NDArray[T]:
        """Resample a map of the window onto the original at this size, with zeros outside."""
        rows, columns = values.shape
        across = ((np.arange(width) + 0.5) / width - self.left) / self.width
        x, y = across * columns - 0.5, (0.5 / height - self.top(across)) / self.height * rows - 0.5
        down = rows / self.height / height
        if len(self.upper_edge) == 1:  # a rectangle needs only an affine warp
            matrix = np.array([[columns / self.width / width, 0, x[0]], [0, down, y[0]]])
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            return cast(NDArray[T], cv2.warpAffine(values, matrix, (width, height), flags=flags))
        steps = (np.arange(height) * down).astype(np.float32)[:, np.newaxis]
        coordinates = np.tile(x.astype(np.float32), (height, 1)), y.astype(np.float32) + steps
        return cast(NDArray[T], cv2.remap(values, *coordinates, cv2.INTER_LINEAR))
