"""The array types that memory is searched with."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reinlog.errors import ConfigError

MAX_DIMENSIONS = 16_000  # as in pgvector

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]


def unit(vectors: Floats) -> Floats:
    """Scaled to length 1, so that a product is a cosine."""
    scaled: Floats = vectors / np.maximum(np.sqrt(np.einsum("...i,...i", vectors, vectors)), 1e-30)[..., None]
    return scaled


def to_unit_vector(given: Any, *, axes: int = 1) -> Floats:
    try:
        with np.errstate(over="ignore"):
            vectors = np.asarray(given, np.float32)
    except (ValueError, TypeError, OverflowError):
        vectors = np.empty(0, np.float32)
    # A larger number would overflow when it is squared.
    if vectors.ndim != axes or not 0 < vectors.shape[-1] <= MAX_DIMENSIONS or not (np.abs(vectors) < 1e16).all():
        raise ConfigError(
            f"A vector must be a list of up to {MAX_DIMENSIONS:,} finite numbers, of the same length as the others."
        )
    return unit(vectors)


def packed(vectors: Floats) -> list[bytes]:
    """As they are stored."""
    return [row.tobytes() for row in vectors.astype("<f2")]


def unpacked(vectors: Sequence[bytes | None], dimensions: int) -> Floats:
    """A missing vector is all zeros."""
    blank = bytes(2 * dimensions)
    halves = np.frombuffer(b"".join([vector or blank for vector in vectors]), "<f2")
    return halves.astype(np.float32).reshape(len(vectors), dimensions)


def highest(scores: Floats | Ints, count: int) -> Ints:
    """Their positions, in no order."""
    return np.arange(len(scores)) if count >= len(scores) else scores.argpartition(-count)[-count:]
