"""One pass over a data set's files, which learns all that the audit and the splitter need."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from retifuse.arrays import Indices
from retifuse.datasets import fingerprints
from retifuse.datasets.dataset import Sample
from retifuse.datasets.duplicates import Appearances
from retifuse.errors import RejectedImageError, UnreadableImageError
from retifuse.images.pixels import is_colour
from retifuse.images.reader import DECODE_SIDE, read_scans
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
class Survey:
    samples: list[Sample]  # with the patient and eye that their files carry
    facts: list[FileFacts]
    appearances: Appearances

    @property
    def patients(self) -> list[str]:
        return [sample.patient for sample in self.samples]

    @property
    def readable(self) -> Indices:
        return np.flatnonzero([not facts.error for facts in self.facts])


def survey(
    samples: list[Sample],
    *,
    min_side: int = DECODE_SIDE,
    visit: Callable[[int, list[Scan]], None] | None = None,
) -> Survey:
    """`visit` gets each file's scans, on a worker thread, so that none is decoded twice."""
    count = len(samples)
    appearances = Appearances(
        digests=np.zeros((count, 16), np.uint8),
        fingerprints=np.zeros((count, fingerprints.LENGTH), np.int8),
        is_colour=np.zeros(count, bool),
    )

    def inspect(index: int) -> tuple[Sample, FileFacts]:
        sample = samples[index]
        try:
            scans = read_scans(sample.path, min_side=min_side)
            usable = [scan for scan in scans if scan.frames]
            if not usable:
                raise RejectedImageError(scans[0].refusal)
            scan = usable[0]
            middle = scan.frames[len(scan.frames) // 2]
            if all(np.ptp(frame[::4, ::4]) < 4 for frame in scan.frames):
                raise RejectedImageError("no retina found: the picture is blank; retake it")
            appearances.digests[index] = np.frombuffer(_digest(usable), np.uint8)
            appearances.fingerprints[index] = fingerprints.fingerprint(middle)
            appearances.is_colour[index] = colour = is_colour(middle)
            if visit:
                visit(index, usable)
        except (UnreadableImageError, RejectedImageError) as error:
            return sample, FileFacts(error=str(error))
        step = max(1, min(middle.shape[:2]) // 64)
        facts = FileFacts(
            size=scan.size,
            frames=sum(len(scan.frames) for scan in usable),
            surround_share=float(np.mean(middle[::step, ::step, 0] < 20)) if colour else 0,
        )
        patient = sample.patient or scan.patient or sample.stand_in
        return replace(sample, patient=patient, eye=sample.eye or scan.eye), facts

    results = list(track(map_in_order(inspect, range(count)), "Reading images", count))
    return Survey(
        _one_spelling([sample for sample, _ in results]),
        [facts for _, facts in results],
        appearances,
    )


def _one_spelling(samples: list[Sample]) -> list[Sample]:
    """P01 and p01 are one patient."""
    spellings = {sample.patient.lower(): sample.patient for sample in reversed(samples)}
    return [replace(sample, patient=spellings[sample.patient.lower()]) for sample in samples]


def _digest(scans: list[Scan]) -> bytes:
    digest = hashlib.sha256()
    for scan in scans:
        for frame in scan.frames:
            digest.update(frame.data)
    return digest.digest()[:16]
