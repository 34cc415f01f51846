"""Which part of the original picture a preprocessed one shows."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from retifuse.images.pixels import resize


@dataclass(frozen=True)
class Window:
    """In shares of the original's width and height. By default, all of it."""

    left: float = 0
    width: float = 1
    upper_edge: tuple[float, ...] = (0,)  # a polynomial of the position across the window
    height: float = 1

    def top(self, across: NDArray[np.floating]) -> NDArray[np.float64]:
        return np.asarray(np.polyval(self.upper_edge, across))

    def within(self, box: "Window") -> "Window":
        """This window of a part of a picture, as a window of the whole. The part is a box."""
        *shape, offset = (box.height * factor for factor in self.upper_edge)
        edge = (*shape, offset + box.upper_edge[-1])
        left = box.left + self.left * box.width
        return Window(left, self.width * box.width, edge, self.height * box.height)

    def cut_out(self, original: NDArray[np.uint8], width: int, height: int) -> NDArray[np.uint8]:
        """The window's part of a picture that lies over the original, at this size."""
        columns, rows = max(1, round(width / self.width)), max(1, round(height / self.height))
        across, down = (
            (np.arange(width) + 0.5) / width,
            (np.arange(height)[:, np.newaxis] + 0.5) / height,
        )
        places = (
            (self.left + across * self.width) * columns,
            (self.top(across) + down * self.height) * rows,
        )
        x, y = (
            np.ascontiguousarray(place - 0.5, np.float32) for place in np.broadcast_arrays(*places)
        )
        return np.asarray(
            cv2.remap(resize(original, columns, rows), x, y, cv2.INTER_LINEAR), np.uint8
        )

    def put_back(self, values: NDArray[np.float32], width: int, height: int) -> NDArray[np.float32]:
        """A map over the window, as a map over the original at this size; zero outside."""
        across = ((np.arange(width) + 0.5) / width - self.left) / self.width
        down = ((np.arange(height)[:, np.newaxis] + 0.5) / height - self.top(across)) / self.height
        rows, columns = values.shape
        places = np.broadcast_arrays(across * columns - 0.5, down * rows - 0.5)
        x, y = (np.ascontiguousarray(place, np.float32) for place in places)
        return np.asarray(cv2.remap(values, x, y, cv2.INTER_LINEAR), np.float32)
