"""Embeddings: the input of a model's last layer, for use in other analyses."""

import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retifuse import tabular
from retifuse.errors import RetifuseError
from retifuse.files import replacing
from retifuse.inference.predictions import WHOLE_VOLUME
from retifuse.inference.predictor import Predictor
from retifuse.inference.results import Predictions
from retifuse.inference.sources import Sources
from retifuse.models.ood import Features
from retifuse.progress import log, track

_ARRAYS = ("file", "frame", "embedding")
_NAMED_WHEN_LEFT_OUT = 5


@dataclass(frozen=True, repr=False, eq=False)
class Embeddings:
    """A row for each picture, and for each B-scan of a volume."""

    file: NDArray[np.str_]
    frame: NDArray[np.int32]  # from 1 in a file with several, else 0
    embedding: Features
    left_out: Predictions  # the pictures that were rejected or unreadable, with the reasons

    def to_dataframe(self, library: tabular.Library = "pandas") -> Any:
        """Return a table with the columns `file`, `frame`, `e0`, `e1` and so on."""
        features = {f"e{at}": values for at, values in enumerate(self.embedding.T)}
        return tabular.from_columns({"file": self.file, "frame": self.frame} | features, library)

    def save(self, path: Path) -> None:
        """Write an .npz file. `numpy.savez` cannot store an array named `file`."""
        with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            for name in _ARRAYS:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, getattr(self, name), allow_pickle=False)

    def __repr__(self) -> str:
        count, width = self.embedding.shape
        return f"Embeddings: {count} pictures, {width} values each, {len(self.left_out)} left out"


def embeddings_of(predictor: Predictor, sources: Sources) -> Embeddings:
    files, frames, vectors = list[str](), list[int](), list[Features]()
    left_out, modalities = Predictions(columns=predictor.columns), set[str | None]()
    for pictures in track(predictor.pictures(sources), "Embedding", len(sources)):
        for picture in pictures:
            row, outputs = picture.row, picture.outputs
            if row.frame == WHOLE_VOLUME:
                continue
            if row.label is None or not outputs:
                left_out.append(row)
                continue
            if outputs.embedding is None:
                raise RetifuseError("A model of format 1 gives no embedding. Use a later model.")
            modalities.add(row.modality)
            if len(modalities) > 1:
                raise RetifuseError(
                    f"{files[0]} and {row.file} go to different models, whose embeddings cannot "
                    "be compared. Choose one with --model, such as --model oct."
                )
            files.append(row.file)
            frames.append(int(row.frame or 0))
            vectors.append(outputs.embedding)
    for row in left_out[:_NAMED_WHEN_LEFT_OUT]:
        log.warning("%s is left out: %s.", row.file, row.reason)
    if not vectors:
        raise RetifuseError("No picture got an embedding. `retifuse predict` gives each reason.")
    return Embeddings(np.array(files), np.array(frames, np.int32), np.stack(vectors), left_out)


def check_embedding_file(path: Path) -> None:
    if path.suffix.casefold() != ".npz" or path.is_dir():
        raise RetifuseError(f"{path} must be a file that ends in .npz.")
    if path.exists() and path.stat().st_size:
        with suppress(Exception), np.load(path, allow_pickle=False) as arrays:
            if set(arrays) == set(_ARRAYS):
                return
        raise RetifuseError(f"{path} holds other data, which would be lost. Choose another -o.")
