"""Finding copies among many images without comparing every pair."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from retifuse.arrays import Indices
from retifuse.datasets.fingerprints import LENGTH, Fingerprints, similarity

# B-scans of different eyes are more alike than photographs are; docs/audit.md has the margins.
COLOUR_THRESHOLD = 0.70
GREY_THRESHOLD = 0.85

_CODE_BITS = 512
_MAX_DIFFERING_BITS = 170  # a cosine of 0.7 flips 130 of them, give or take 10
_SORTINGS = 96
_NEIGHBOURS = 12
_CHUNK = 4096


@dataclass(frozen=True)
class Appearances:
    """What images look like, a row for each. An unread image has only zeros."""

    digests: NDArray[np.uint8]  # of the decoded pixels
    fingerprints: Fingerprints
    is_colour: NDArray[np.bool_]

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def copy_groups(images: Appearances) -> Indices:
    """A number for each image, shared by exact and near copies."""
    count = len(images.digests)
    read = np.flatnonzero(images.digests.any(axis=1))
    _, firsts, same_as = np.unique(
        images.digests[read], axis=0, return_index=True, return_inverse=True
    )
    distinct = read[firsts]
    links = [np.column_stack([read, distinct[same_as.ravel()]])]
    candidates = distinct[_candidate_pairs(_codes(images.fingerprints, distinct))]
    for pairs in _chunks(candidates):
        first, second = pairs.T
        both_colour = images.is_colour[first] & images.is_colour[second]
        threshold = np.where(both_colour, COLOUR_THRESHOLD, GREY_THRESHOLD)
        alike = similarity(images.fingerprints[first], images.fingerprints[second]) >= threshold
        links.append(pairs[alike])
    return linked_groups(count, np.concatenate(links))


def linked_groups(count: int, links: Indices) -> Indices:
    """Number the groups that pairs of indices join, directly or through others."""
    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.intp)


def _codes(fingerprints: Fingerprints, rows: Indices) -> NDArray[np.bool_]:
    """Signs of random projections: two codes differ in proportion to their images' angle."""
    planes = np.random.default_rng(0).standard_normal((LENGTH, _CODE_BITS), np.float32)
    codes = np.empty((len(rows), _CODE_BITS), bool)
    for chunk in _chunks(np.arange(len(rows))):
        codes[chunk] = fingerprints[rows[chunk]].astype(np.float32) @ planes > 0
    return codes


def _candidate_pairs(codes: NDArray[np.bool_]) -> Indices:
    """Sort by many random choices of bits. Copies land close together in some of the orders."""
    count = len(codes)
    words = np.packbits(codes, axis=1).view(np.uint64)
    random = np.random.default_rng(0)
    found = [np.empty(0, np.intp)]
    for _ in range(_SORTINGS):
        bits = np.take(codes, random.choice(_CODE_BITS, 32, replace=False), axis=1)
        order = np.argsort(np.packbits(bits, axis=1).view(">u4").ravel(), kind="stable")
        ordered = words[order]
        for gap in range(1, min(_NEIGHBOURS + 1, count)):
            differing = np.bitwise_count(ordered[gap:] ^ ordered[:-gap]).sum(axis=1)
            close = np.flatnonzero(differing <= _MAX_DIFFERING_BITS)
            first, second = order[close], order[close + gap]
            found.append(np.minimum(first, second) * count + np.maximum(first, second))
    return np.column_stack(np.divmod(np.unique(np.concatenate(found)), max(count, 1)))


def _chunks(rows: Indices) -> Iterator[Indices]:
    return (rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK))
