"""One pass over a data set's files, which collects all that the audit and the split need."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from retifuse.arrays import Indices
from retifuse.datasets import fingerprints
from retifuse.datasets.dataset import Case
from retifuse.datasets.duplicates import ImageHashes
from retifuse.errors import RejectedImageError, UnreadableImageError
from retifuse.images.composite import bare_bscan, is_photograph
from retifuse.images.pixels import is_colour
from retifuse.images.reader import DECODE_SIDE, read_identity, read_scans
from retifuse.images.scan import Scan
from retifuse.parallel import map_in_order
from retifuse.progress import track


@dataclass(frozen=True, slots=True, kw_only=True)
class FileFacts:
    error: str = ""  # why the file cannot be used; the rest is then unknown
    size: tuple[int, int] = (0, 0)
    frames: int = 0
    surround_share: float = 0  # of the picture that is black around the retina


@dataclass(frozen=True)
class DatasetIndex:
    cases: list[Case]  # with the patient and eye that their files carry
    facts: list[FileFacts]
    hashes: ImageHashes

    @property
    def patients(self) -> list[str]:
        return [case.patient for case in self.cases]

    @property
    def readable(self) -> Indices:
        return np.flatnonzero([not facts.error for facts in self.facts])


def index_cases(
    cases: list[Case],
    *,
    min_side: int = DECODE_SIDE,
    visit: Callable[[int, list[Scan], bytes], None] | None = None,
    title: str = "Reading images",
) -> DatasetIndex:
    """Read every file once. `visit` receives each file's scans and digest on a worker thread."""
    count = len(cases)
    hashes = ImageHashes(
        digests=np.zeros((count, 16), np.uint8),
        fingerprints=np.zeros((count, fingerprints.LENGTH), np.int8),
        is_colour=np.zeros(count, bool),
    )

    def inspect(index: int) -> tuple[Case, FileFacts]:
        case = cases[index]
        try:
            usable = usable_scans(read_scans(case.path, min_side=min_side))
            scan = usable[0]
            middle = scan.frames[len(scan.frames) // 2]
            middle = middle if is_photograph(middle) else bare_bscan(middle)[0]
            if all(np.ptp(frame[::4, ::4]) < 4 for frame in scan.frames):
                raise RejectedImageError("no retina found: the picture is blank; retake it")
            hashes.digests[index] = np.frombuffer(digest := _digest(usable), np.uint8)
            hashes.fingerprints[index] = fingerprints.fingerprint(middle)
            hashes.is_colour[index] = colour = is_colour(middle)
            if visit:
                visit(index, usable, digest)
        except (UnreadableImageError, RejectedImageError) as error:
            return case.with_identity(read_identity(case.path)), FileFacts(error=str(error))
        step = max(1, min(middle.shape[:2]) // 64)
        facts = FileFacts(
            size=scan.size,
            frames=sum(len(scan.frames) for scan in usable),
            surround_share=float(np.mean(middle[::step, ::step, 0] < 20)) if colour else 0,
        )
        return case.with_identity(scan), facts

    results = list(track(map_in_order(inspect, range(count)), title, count))
    return DatasetIndex([case for case, _ in results], [facts for _, facts in results], hashes)


def usable_scans(scans: list[Scan]) -> list[Scan]:
    if not (usable := [scan for scan in scans if scan.frames]):
        raise RejectedImageError(scans[0].refusal)
    return usable


def _digest(scans: list[Scan]) -> bytes:
    digest = hashlib.sha256()
    for scan in scans:
        for frame in scan.frames:
            digest.update(frame.data)
    return digest.digest()[:16]
