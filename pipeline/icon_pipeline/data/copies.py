"""Which images of a class are one picture: saved again, resized, mirrored or turned.

A short outline, which no turn changes, finds the candidates. Two of them are copies if their fine detail agrees
everywhere once one is turned onto the other. Images that only look alike agree in their outlines, and not in that.
"""

from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import scipy  # whose parts are imported at their first use
from numpy.typing import NDArray
from PIL import Image

from icon_core.errors import plural
from icon_core.scenarios import Indices, joined_sets, linked
from icon_pipeline.data.images import UNREADABLE, RawImage, UnreadableImage, flatten, read_image
from icon_pipeline.data.table import UNLABELLED, Cells, ImageTable
from icon_pipeline.digests import digest, positions_of
from icon_pipeline.environment import in_threads, progress
from icon_pipeline.io import kept_path, make_room_beside, replacing
from icon_pipeline.options import ReadingOptions

Floats = NDArray[Any]

SIDE = 64
RINGS = 8
ANGLES = 128
HARMONICS = 6
CANDIDATES = 8  # for each image
# These were chosen on training images, as benchmarks/copies.py measures.
FARTHEST_OUTLINE = 0.15
DETAIL = 1, 3  # the blurs, in pixels, between which it lies
LEAST_DETAIL = 0.3  # in grey levels
FARTHEST_COPY = 0.33  # the difference in detail, as a share of the detail
PATCHIEST = 8.5  # the largest difference over the usual one
ROUNDING = 0.1  # in grey levels
MOST_COPIES = 10  # a set of more, that is most of its class, is of a fixed camera
FILES_AT_ONCE = 256


def sketch_of(raw: RawImage) -> Floats:
    """A small grey square. That of an unreadable image is blank."""
    with suppress(UnreadableImage):
        image = flatten(read_image(raw, reduced_for=SIDE), "grey").convert("F")
        return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    return np.zeros((SIDE, SIDE), np.float32)


@cache
def _rings() -> Any:
    """The matrix that samples a sketch on circles about its middle, each as wide as the gap between them."""
    radii = (np.arange(4 * RINGS) + 0.5) * (SIDE / 2 - 3) / (4 * RINGS)
    points = np.outer(radii, np.exp(2j * np.pi * np.arange(ANGLES) / ANGLES)).ravel()
    places = np.stack([points.imag, points.real])[..., None] + (SIDE - 1) / 2
    down, across = np.maximum(0, 1 - np.abs(places - np.arange(SIDE))).astype(np.float32)
    by_ring = (one.reshape(RINGS, 4, ANGLES, SIDE) for one in (down, across))
    return scipy.sparse.csr_array(np.einsum("rwad,rwac->radc", *by_ring).reshape(-1, SIDE**2) / 4)


def _waves(sketch: Floats) -> Floats:
    """Around each ring. A turn changes only their phases."""
    rings = (_rings() @ sketch.ravel()).reshape(RINGS, ANGLES)
    return np.asarray(np.fft.rfft(rings - rings.mean()) * np.sqrt(np.arange(RINGS) + 0.5)[:, None])


def outline_of(sketch: Floats) -> Floats:
    strengths = np.abs(_waves(sketch)[:, :HARMONICS]).ravel()
    return np.asarray(strengths / max(np.linalg.norm(strengths), 1), np.float16)


def _detail(sketch: Floats) -> Floats:
    blurred = scipy.ndimage.gaussian_filter
    return np.asarray(blurred(sketch, DETAIL[0]) - blurred(sketch, DETAIL[1]))


def difference(first: Floats, second: Floats) -> float:
    """Between two sketches' details. It is infinite where it lies in one patch, as a fixed camera's images differ."""
    own = _detail(first)
    mirrors = second, second[:, ::-1]
    fits = np.array([np.fft.irfft((_waves(own) * _waves(_detail(one)).conj()).sum(0), 720) for one in mirrors])
    mirror, half_degrees = np.unravel_index(fits.argmax(), fits.shape)
    angle = -float(half_degrees) / 2
    is_shared = np.ones_like(first, bool)
    if abs(angle - 90 * round(angle / 90)) <= 1:
        turned = np.rot90(mirrors[mirror], round(angle / 90))
    else:  # either may have lost its corners
        turned = np.asarray(Image.fromarray(mirrors[mirror]).rotate(angle, Image.Resampling.BICUBIC))
        is_shared = np.hypot(*(np.indices(first.shape) - (SIDE - 1) / 2)) < SIDE / 2 - 2 * DETAIL[1]
    own = own[is_shared]
    other = _detail(turned)[is_shared]
    if min(own.std(), other.std()) < LEAST_DETAIL:
        return np.inf
    left = own - other * own.std() / other.std()
    return float(left.std() / own.std()) if np.abs(left).max() < PATCHIEST * (left.std() + ROUNDING) else np.inf


def _outlines(table: ImageTable) -> Floats:
    """They are kept by their images' digests, so that an update decodes only what is new."""
    path = kept_path(f"outlines-{digest(str(table.origin.folder), RINGS, HARMONICS)}.npz")
    outlines = np.zeros((len(table), RINGS * HARMONICS), np.float16)
    with suppress(Exception), np.load(path) as kept:  # it may be missing, or damaged in any way
        places = positions_of(table.digests, kept["digests"])
        outlines[places >= 0] = kept["outlines"][places[places >= 0]]
    lacking = np.flatnonzero(~outlines.any(1))
    with progress("Looking for copies", len(lacking), "images") as advance:
        for start in range(0, len(lacking), FILES_AT_ONCE):
            rows = lacking[start : start + FILES_AT_ONCE]
            outlines[rows] = in_threads(lambda image: outline_of(sketch_of(image)), table.images[rows])
            advance(len(rows))
    if len(lacking) >= FILES_AT_ONCE:
        with suppress(OSError), replacing(path) as scratch, scratch.open("wb") as file:
            np.savez(file, digests=table.digests, outlines=outlines)
        make_room_beside(path)
    return outlines


def _sets_among(images: Cells, outlines: Floats) -> Indices:
    """For each of a class's different files, the first of its copies."""
    if len(images) < 2:
        return np.arange(len(images))
    tree = scipy.spatial.KDTree(outlines)
    _, others = tree.query(outlines, 1 + CANDIDATES, distance_upper_bound=FARTHEST_OUTLINE, workers=-1)
    is_another = (others < len(images)) & (others != np.arange(len(images))[:, None])
    rows, ranks = np.nonzero(is_another & outlines.any(1, keepdims=True))
    pairs = np.unique(np.sort([rows, others[rows, ranks]], axis=0), axis=1)
    sketches = dict(zip(needed := np.unique(pairs), in_threads(sketch_of, images[needed]), strict=True))
    found = np.array([difference(sketches[one], sketches[other]) for one, other in pairs.T])
    # Among images as plain as digits, some agree by chance. A copy is far nearer than those that only look alike.
    alike = np.full(len(images), np.inf)
    for ends in pairs:
        np.minimum.at(alike, ends, np.where(found >= FARTHEST_COPY, found, np.inf))
    sets = linked(len(images), *pairs[:, found < np.minimum(FARTHEST_COPY, alike[pairs].min(0) / 2)])
    return np.where(np.bincount(sets)[sets] > max(MOST_COPIES, len(images) / 2), np.arange(len(images)), sets)


def with_copies_found(table: ImageTable, options: ReadingOptions) -> ImageTable:
    """A drawn split is drawn again, with each picture on one side. Imported rows are copies only if equal."""
    if table.keeps_its_split:
        return table
    rows = np.flatnonzero(table.are_first(options.per_class) & (table.splits != UNLABELLED))
    own = table[rows].with_digests()
    files = np.where(own.digests == UNREADABLE, 0, own.digests)
    pictures = np.zeros_like(files)
    if table.origin.has_images and len(rows):
        firsts = np.flatnonzero((joined_sets(files) == np.arange(len(rows))) & (files != 0))
        outlines = _outlines(different := own[firsts])
        numbers = different.numbers
        for its in np.split(np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum()[:-1]):
            pictures[firsts[its]] = different.digests[its][_sets_among(different.images[its], outlines[its])]
    sets = joined_sets(files, pictures)
    table = table.changed(digests=table.digests.copy(), copy_of=np.zeros_like(table.digests))
    table.digests[rows] = own.digests
    table.copy_of[rows] = np.where(np.bincount(sets)[sets] > 1, files[sets], 0)
    if not (copies := len(sets) - len(np.unique(sets))):
        return table
    table.origin.notes.append(("Copies", f"{plural(copies, 'image', 'is/are')} the same picture as another"))
    is_drawn_whole = table.origin.is_drawn and not options.per_class
    return table.with_test_drawn(options.test_share, options.seed) if is_drawn_whole else table
