"""DICOM series whose files, one for each B-scan, reach the server one after another."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from retifuse.inference.postprocessing import with_doubt
from retifuse.inference.predictions import Prediction
from retifuse.inference.series import join_series

_INCOMPLETE = "more slices of this DICOM series may exist, so it is not cleared"


def join_files(files: Mapping[str, Prediction], *, is_complete: bool) -> Iterator[list[Prediction]]:
    """The rows of each volume, or of each file that joins none, as `predict` joins them.

    `files` are those of one series, in the order of their arrival. Each row gets its file's key in
    `case.path`. A part of the series can be referred, but only the whole series is cleared.
    """
    rows = [replace(row, case=replace(row.case, path=Path(key))) for key, row in files.items()]
    positions = {row.position for row in rows}
    for _, own in join_series((None, [row]) for row in rows):
        is_whole = is_complete and {row.position for row in own} == positions
        yield own if is_whole else [*own[:-1], with_doubt(own[-1], _INCOMPLETE)]
