"""Out-of-distribution detection by the Mahalanobis distance in a feature space."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Indices
from retifuse.errors import readable
from retifuse.models.folder import COPY_AGAIN

Features = NDArray[np.float32]

_STORED_NAMES = {"threshold": "reach"}
_MOST_AXES = 48
_IMAGES_PER_AXIS = 8  # so that the axes describe the population, not single images


@dataclass(frozen=True, kw_only=True)
class MahalanobisDetector:
    """A Gaussian for each class, with shared principal axes and one variance for the rest."""

    scale: Features  # of each feature
    centres: Features
    axes: Features
    spreads: Features  # along each axis, and last across the rest
    threshold: float = 1  # the largest distance that is in distribution

    @classmethod
    def fit(cls, features: Features, groups: Indices | None = None) -> Self:
        spread = features.std(axis=0)
        scale = spread + 0.1 * spread.mean() + np.float32(1e-6)
        points = features / scale
        names, members = np.unique(0 if groups is None else groups, return_inverse=True)
        members = np.broadcast_to(members, len(points))
        centres = np.stack([points[members == at].mean(axis=0) for at in range(len(names))])
        _, strengths, axes = np.linalg.svd(points - centres[members], full_matrices=False)
        count = min(_MOST_AXES, len(points) // _IMAGES_PER_AXIS, points.shape[1] // 2)
        variances = strengths**2 / len(points)
        rest = variances[count:].sum() / (points.shape[1] - count) + 1e-6
        spreads = np.sqrt(np.r_[np.maximum(variances[:count], rest), rest], dtype=np.float32)
        return cls(scale=scale, centres=centres, axes=axes[:count], spreads=spreads)

    def distance(self, features: Features) -> Features:
        """Return the distance to the nearest centre, scaled to about 1 for a typical image."""
        offsets = (features / self.scale)[:, np.newaxis] - self.centres
        along = (offsets @ self.axes.T) ** 2
        across = np.maximum(0, (offsets**2).sum(axis=2) - along.sum(axis=2))
        squares = along @ self.spreads[:-1] ** -2 + across / self.spreads[-1] ** 2
        return np.asarray(np.sqrt(squares.min(axis=1) / len(self.scale)))

    def score(self, features: Features) -> float:
        """Return one picture's score. Above 1, it is out of distribution."""
        return float(self.distance(features[np.newaxis])[0] / self.threshold)

    def save(self, path: Path) -> None:
        np.savez(
            path, **{_STORED_NAMES.get(name, name): value for name, value in vars(self).items()}
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        with readable(path, COPY_AGAIN), np.load(path, allow_pickle=False) as file:
            return cls(
                **{
                    field.name: file[_STORED_NAMES.get(field.name, field.name)]
                    for field in fields(cls)
                }
            )
