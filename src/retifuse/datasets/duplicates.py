"""Finding copies among many images without comparing every pair."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from retifuse.arrays import Indices, Mask
from retifuse.datasets.fingerprints import LENGTH, Fingerprints, mirrored, similarity

# B-scans of different eyes are more alike than photographs are; docs/audit.md has the margins.
COLOUR_THRESHOLD = 0.70
GREY_THRESHOLD = 0.85

Codes = NDArray[np.uint8]
CODE_BYTES = 64

_CODE_BITS = 8 * CODE_BYTES
_MAX_DIFFERING_BITS = 170  # a cosine of 0.7 flips 130 of them, give or take 10
_SORTINGS = 96
_NEIGHBOURS = 12
_CHUNK = 4096


@dataclass(frozen=True)
class ImageHashes:
    """Exact and perceptual hashes, with a row for each image. An unread image has zeros."""

    digests: NDArray[np.uint8]  # of the decoded pixels
    fingerprints: Fingerprints
    is_colour: Mask

    @property
    def is_read(self) -> Mask:
        return np.asarray(self.digests.any(axis=1))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def copy_groups(images: ImageHashes) -> Indices:
    """Return a group number for each image. Exact, near and mirrored copies share one."""
    count = len(images.digests)
    read = np.flatnonzero(images.is_read)
    _, firsts, same_as = np.unique(
        images.digests[read], axis=0, return_index=True, return_inverse=True
    )
    distinct = read[firsts]
    links = [np.column_stack([read, distinct[same_as.ravel()]])]
    candidates = _candidate_pairs(_codes_both_ways(images.fingerprints, distinct))
    for pairs in _chunks(np.tile(distinct, 2)[candidates]):
        first, second = pairs.T
        both_colour = images.is_colour[first] & images.is_colour[second]
        threshold = np.where(both_colour, COLOUR_THRESHOLD, GREY_THRESHOLD)
        one, other = images.fingerprints[first], images.fingerprints[second]
        alike = np.maximum(similarity(one, other), similarity(one, mirrored(other))) >= threshold
        links.append(pairs[alike])
    return linked_groups(count, np.concatenate(links))


def linked_groups(count: int, links: Indices) -> Indices:
    """Number the groups that pairs of indices join, directly or through others."""
    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.intp)


def matching_codes(images: ImageHashes, known: Codes) -> Mask:
    """Return a mask of the images that match a known code. Less exact than `copy_groups`."""
    matches, read = np.zeros(len(images.digests), bool), np.flatnonzero(images.is_read)
    if not len(known):
        return matches
    both_ways = _codes_both_ways(images.fingerprints, read)
    distinct, same_as = np.unique(both_ways, axis=0, return_inverse=True)
    codes = np.r_[distinct, np.unique(known, axis=0)]
    first, second = _candidate_pairs(codes).T
    across = (first < len(distinct)) & (second >= len(distinct))
    first, second = first[across], second[across]
    nearest = np.full(len(distinct), _CODE_BITS)
    np.minimum.at(nearest, first, np.bitwise_count(codes[first] ^ codes[second]).sum(1, np.intp))
    thresholds = np.where(images.is_colour[read], COLOUR_THRESHOLD, GREY_THRESHOLD)
    matches[read] = (
        np.cos(np.pi * nearest[same_as.reshape(2, -1)].min(0) / _CODE_BITS) >= thresholds
    )
    return matches


def codes_of(fingerprints: Fingerprints, rows: Indices, *, mirror: bool = False) -> Codes:
    """Return SimHash codes: the number of differing bits grows with the fingerprints' angle."""
    # Codes are stored, and NumPy does not promise the same random numbers in each release.
    noise = np.frombuffer(hashlib.shake_256(b"retifuse").digest(LENGTH * _CODE_BITS), np.int8)
    weights = noise.reshape(LENGTH, _CODE_BITS)
    planes = (mirrored(weights.T).T if mirror else weights) + np.float32(0.5)
    codes = np.empty((len(rows), CODE_BYTES), np.uint8)
    for chunk in _chunks(np.arange(len(rows))):
        codes[chunk] = np.packbits(fingerprints[rows[chunk]].astype(np.float32) @ planes > 0, 1)
    return codes


def _codes_both_ways(fingerprints: Fingerprints, rows: Indices) -> Codes:
    """Return the codes of these rows, and then those of their mirror images."""
    return np.concatenate([codes_of(fingerprints, rows), codes_of(fingerprints, rows, mirror=True)])


def _candidate_pairs(codes: Codes) -> Indices:
    """Return likely copies: codes that lie close together when sorted by random bits."""
    count, words, all_bits = len(codes), codes.view(np.uint64), np.unpackbits(codes, axis=1)
    random = np.random.default_rng(0)
    found = [np.empty(0, np.intp)]
    for _ in range(_SORTINGS):
        bits = np.take(all_bits, random.choice(_CODE_BITS, 32, replace=False), axis=1)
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
