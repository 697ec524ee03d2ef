"""Finding images that show the same thing: video frames, overlapping tiles, and files saved again.

Corners whose binary descriptors share a hash vote for a pair of images and a shift between them. A pair
counts if its thumbnails' detail then correlates. Each corner meets only a few others, so the work is linear.
"""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from semiseg.datasets.measuring import measure_all
from semiseg.io.images import read_image
from semiseg.io.pictures import to_rgb

SIDE = 192
"""Corners are sought in the image at this longer side."""
SHRINK = 4
"""The thumbnail is this much smaller again."""
CORNERS = 64
DESCRIPTOR_BYTES = 32
HASH_BYTES = 3
MOST_BITS_APART = 48
SHIFT_BIN = 8
FEWEST_VOTES = 3
MOST_PARTNERS = 16
SMALLEST_OVERLAP = 0.2
LEAST_CORRELATION = 0.6


class Signature(NamedTuple):
    """What an image is compared by. The first descriptor is the whole image's, and the rest corners'."""

    descriptors: np.ndarray  # uint8 [n, 32]
    places: np.ndarray  # uint8 [n, 2], x and y
    detail: np.ndarray  # int8 [h, w]: the thumbnail without its slow changes of light


def find_near_copies(root: Path, images: Sequence[str], among: Sequence[str]) -> list[tuple[str, str]]:
    """Return pairs of one of `images` and another, among `among`, that is a near-copy of it.

    An image with many copies gets only some of them, but enough to link them all.
    """
    if not images or not among:
        return []
    paths = sorted({*images, *among})
    measured = measure_all(
        _measure, [root / path for path in paths], root=root, title="Looking for near-copies"
    )
    signatures = {
        path: _decode(each) for path, each in zip(paths, measured, strict=True) if isinstance(each, list)
    }
    names, queries, references = list(signatures), set(images), set(among)
    pairs = match_signatures(
        list(signatures.values()),
        is_query=np.array([name in queries for name in names], bool),
        is_reference=np.array([name in references for name in names], bool),
    )
    return [(names[first], names[second]) for first, second in pairs]


def signature_of(image: np.ndarray) -> Signature:
    """Describe an image [H, W, bands]."""
    step = max(1, max(image.shape[:2]) // (4 * SIDE))
    grey = cv2.cvtColor(to_rgb(image[::step, ::step]), cv2.COLOR_RGB2GRAY)
    height, width = (max(2, round(side * SIDE / SHRINK / max(grey.shape))) for side in grey.shape)
    grey = cv2.resize(grey, (SHRINK * width, SHRINK * height), interpolation=cv2.INTER_AREA)
    thumbnail = cv2.resize(grey.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
    detail = cv2.GaussianBlur(thumbnail, (0, 0), 0.5) - cv2.GaussianBlur(thumbnail, (0, 0), 1.2)
    detail = detail * (127 / max(float(np.abs(detail).max()), 1.0))

    layout = cv2.resize(thumbnail, (17, 16), interpolation=cv2.INTER_AREA)
    # Transposed, so that one hash spans the image and not a strip of sky.
    whole = np.packbits((layout[:, 1:] > layout[:, :-1]).reshape(8, -1).T)
    corners = cv2.goodFeaturesToTrack(grey, CORNERS, qualityLevel=0.01, minDistance=6, blockSize=5)
    upright = [] if corners is None else [cv2.KeyPoint(x, y, 31, angle=0) for x, y in corners[:, 0].tolist()]
    kept, descriptors = cv2.ORB.create(nlevels=1, edgeThreshold=14).compute(grey, upright)
    return Signature(
        descriptors=np.vstack([whole, descriptors]) if kept else whole[None],
        places=np.array([(0, 0), *(corner.pt for corner in kept)], np.uint8),
        detail=detail.round().astype(np.int8),
    )


def match_signatures(
    signatures: Sequence[Signature], is_query: np.ndarray, is_reference: np.ndarray
) -> list[tuple[int, int]]:
    """Return the positions of queries and references that are near-copies."""
    if not is_query.any() or not is_reference.any():
        return []
    counts = [len(each.places) for each in signatures]
    owners = np.repeat(np.arange(len(signatures)), counts)
    places = np.concatenate([each.places for each in signatures]).astype(np.int64)
    descriptors = np.concatenate([each.descriptors for each in signatures])
    first, second = _similar_descriptors(descriptors, owners, is_query[owners], is_reference[owners])

    shifts = places[second] - places[first]
    bins = (shifts + SIDE + SHIFT_BIN // 2) // SHIFT_BIN
    bins_per_axis = 2 * SIDE // SHIFT_BIN + 2
    sizes = (len(signatures), len(signatures), bins_per_axis, bins_per_axis)
    ballots = np.ravel_multi_index((owners[first], owners[second], *bins.T), sizes)
    is_whole = ~places[first].any(1) & ~places[second].any(1)
    _, example, ballot_of_match = np.unique(ballots, return_index=True, return_inverse=True)
    votes = np.bincount(ballot_of_match, weights=np.where(is_whole, FEWEST_VOTES, 1))
    total_shifts = np.stack([np.bincount(ballot_of_match, weights=axis) for axis in shifts.T], axis=1)
    mean_shifts = total_shifts / np.bincount(ballot_of_match)[:, None]

    pairs, tries = set(), np.zeros(len(signatures), int)
    for ballot in np.argsort(-votes, kind="stable")[: np.count_nonzero(votes >= FEWEST_VOTES)]:
        query, reference = int(owners[first[example[ballot]]]), int(owners[second[example[ballot]]])
        if (query, reference) not in pairs and tries[query] < MOST_PARTNERS:
            tries[query] += 1
            shift = mean_shifts[ballot] / SHRINK
            if (
                _correlation(signatures[query].detail, signatures[reference].detail, shift)
                >= LEAST_CORRELATION
            ):
                pairs.add((query, reference))
    return sorted(pairs)


def _similar_descriptors(
    descriptors: np.ndarray, owners: np.ndarray, is_query: np.ndarray, is_reference: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pair each query with the references just before and after its image that share a hash and are close."""
    queries, references = np.flatnonzero(is_query), np.flatnonzero(is_reference)
    words, image_count, found = descriptors.view(np.uint64), owners[-1] + 1, []
    for start in range(0, DESCRIPTOR_BYTES - HASH_BYTES + 1, HASH_BYTES):
        hashes = descriptors[:, start : start + HASH_BYTES] @ 256 ** np.arange(HASH_BYTES)
        keys = hashes * image_count + owners
        ordered = references[np.argsort(keys[references])]
        asking = queries[np.argsort(keys[queries])]  # Sorted, the searches stay in the processor's cache.
        before = np.searchsorted(keys[ordered], keys[asking], side="left") - 1
        after = np.searchsorted(keys[ordered], keys[asking], side="right")
        for positions in (before, after):
            partners = ordered[positions.clip(0, len(ordered) - 1)]
            is_candidate = (hashes[partners] == hashes[asking]) & (owners[partners] != owners[asking])
            ours, theirs = asking[is_candidate], partners[is_candidate]
            is_close = np.bitwise_count(words[ours] ^ words[theirs]).sum(1) <= MOST_BITS_APART
            found.append(ours[is_close] * len(descriptors) + theirs[is_close])
    return np.divmod(np.unique(np.concatenate(found)), len(descriptors))


def _correlation(first: np.ndarray, second: np.ndarray, shift: np.ndarray) -> float:
    """Correlate two thumbnails where they overlap, once the second is moved back by `shift` (x, y)."""
    x, y = shift.tolist()
    height, width = first.shape
    rows = slice(max(0, int(-y) + 1), max(0, min(height, int(len(second) - y)) - 1))
    columns = slice(max(0, int(-x) + 1), max(0, min(width, int(second.shape[1] - x)) - 1))
    moved = cv2.warpAffine(second.astype(np.float32), np.array([[1, 0, -x], [0, 1, -y]]), (width, height))
    ours, theirs = first[rows, columns].astype(np.float32), moved[rows, columns]
    if ours.size < SMALLEST_OVERLAP * min(first.size, second.size):
        return 0.0
    # Roots, so that one strong edge, which many scenes share, does not decide.
    left, right = (np.sign(each) * np.sqrt(np.abs(each)) for each in (ours, theirs))
    return float((left * right).sum() / max(1e-6, np.linalg.norm(left) * np.linalg.norm(right)))


def _measure(path: Path) -> list[tuple[int, str]]:
    return [(len(part), base64.b64encode(part.tobytes()).decode()) for part in signature_of(read_image(path))]


def _decode(measured: list[tuple[int, str]]) -> Signature:
    parts = zip(measured, (np.uint8, np.uint8, np.int8), strict=True)
    return Signature(
        *(np.frombuffer(base64.b64decode(text), kind).reshape(rows, -1) for (rows, text), kind in parts)
    )
