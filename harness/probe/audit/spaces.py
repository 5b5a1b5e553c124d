"""Writes a code into an observation of any space, and reduces a layer's input to a few numbers.

The two belong together: whatever wrappers lie between them, a run of neighbouring numbers in the
reduced input should be the code, up to a scale and an offset for each.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .recording import MAX_CODE_SIZE

MIN_LEVELS = 64  # that an integer needs to carry a part of a code
MIN_IMAGE_SIDE = 5
MOST_LEVELS = 32  # that are used of a discrete space
DISCRETE_SPACES = ("Discrete", "MultiDiscrete", "MultiBinary")
CHANNEL_CONTRAST = 0.2  # of the range; each channel has its own offset within this
KEPT_COLUMNS, KEPT_CHANNELS = 48, 12  # at each end of a wide input


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Return whether an image's channels are axis -3 or -1, or None if its shape does not say."""
    first, middle, last = shape[-3:]
    if first == last:
        return None
    if middle in (first, last):  # the two sides of a square
        return -1 if first == middle else -3
    return None if min(first, last) > 4 else -3 if first < last else -1


class BoxWriter:
    """Fills a Box. A vector repeats the code, and an image has a band for each of its numbers."""

    def __init__(self, space: Any, first_part: int) -> None:
        self.dtype = space.dtype
        self.is_integer = not np.issubdtype(space.dtype, np.floating)
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        # Stay near zero, where networks work, unless the bounds look like those of pixels.
        width = np.minimum(high / 2 - low / 2, np.where(self.is_integer | (high == 255), 127.5, 1))
        self.low = np.clip(-width, low, high - 2 * width)
        self.width = 2 * width
        self.carries_code = not self.is_integer or bool(self.width.min() >= MIN_LEVELS)
        self.image = _image_axes(space.shape, space.dtype)
        if self.image:
            self.parts, offsets = _image_pattern(space.shape, *self.image)
            self.low = self.low + offsets * self.width
            self.width = self.width * (1 - CHANNEL_CONTRAST)
        else:
            self.parts = first_part + np.arange(low.size).reshape(space.shape)

    def __call__(self, code: np.ndarray) -> np.ndarray:
        values = self.low + self.width * code.take(self.parts, mode="wrap")
        return np.asarray(np.rint(values) if self.is_integer else values, self.dtype)


def _image_axes(shape: tuple[int, ...], dtype: Any) -> tuple[int, int] | None:
    """Return the axes of an image's height and width, or None for any other array."""
    if len(shape) < 2 or (len(shape) == 2 and dtype != np.uint8 and min(shape) < 32):
        return None
    axes = (-3, -2) if len(shape) > 2 and channel_axis(shape) == -1 else (-2, -1)
    return axes if min(shape[axis] for axis in axes) >= MIN_IMAGE_SIDE else None


def _image_pattern(shape: tuple[int, ...], *axes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the part of the code and the offset of each pixel, as arrays that broadcast.

    The bands are nested corners, so the diagonal crosses them all even after a resize or a swap of
    height and width.
    """
    grid = np.indices(shape, sparse=True)
    rows, columns = (grid[axis] * MAX_CODE_SIZE // shape[axis] for axis in axes)
    if len(shape) == 2:
        return np.maximum(rows, columns), np.zeros(())
    axis = -1 if axes == (-3, -2) else -3
    return np.maximum(rows, columns), CHANNEL_CONTRAST * grid[axis] / shape[axis]


class LevelWriter:
    """Fills a discrete space with its lowest value, except for one level from 0 to `levels`.

    The level is the value of the widest component, or else the position of a single 1.
    """

    def __init__(self, space: Any) -> None:
        if hasattr(space, "low"):
            low, counts = space.low, space.high.astype(float) - space.low + 1
        elif type(space).__name__ == "MultiBinary":
            low, counts = 0, np.full(space.shape, 2)
        else:
            low, counts = (
                getattr(space, "start", 0),
                np.asarray(getattr(space, "nvec", None) if space.shape else space.n),
            )
        self.lowest = np.broadcast_to(low, counts.shape).astype(space.dtype)
        self.widest = int(counts.argmax())
        self.is_one_hot = bool(counts.size > counts.max() and counts.min() > 1)
        self.levels = int(min(counts.size if self.is_one_hot else counts.max(), MOST_LEVELS))

    def __call__(self, level: int | None) -> Any:
        values = self.lowest.copy()
        if level is not None:
            position, increment = (level, 1) if self.is_one_hot else (self.widest, level)
            values.flat[position] = int(values.flat[position]) + increment
        return values[()]


class ObservationWriter:
    """Turns codes into observations of a space, which may be a Dict or a Tuple of others.

    A space with only discrete parts has no room for a code. Its observations show one number of the
    code, rounded to one of `levels`, and other runs show the rest.
    """

    def __init__(self, space: Any, code_part: int = 0) -> None:
        self.code_part = code_part
        self.discrete_parts: list[LevelWriter] = []
        self.capacity = 0  # how many numbers of a code an observation can carry
        self.image_shapes: list[tuple[int, ...]] = []
        self.write = self._writer_for(space)
        self.widest_part = max(self.discrete_parts, key=lambda part: part.levels, default=None)
        self.levels = self.widest_part.levels if self.widest_part and not self.capacity else 0
        self.code_size = MAX_CODE_SIZE if self.levels > 1 else min(self.capacity, MAX_CODE_SIZE)

    def _writer_for(self, space: Any) -> Any:
        """Return a function of a code and a real observation. What has no numbers stays real."""
        parts = getattr(space, "spaces", None)
        if hasattr(parts, "items"):
            by_key = {key: self._writer_for(part) for key, part in parts.items()}  # type: ignore[union-attr]
            return lambda code, real: {k: write(code, real[k]) for k, write in by_key.items()}
        if parts is not None:
            writers = [self._writer_for(part) for part in parts]
            return lambda code, real: tuple(write(code, r) for write, r in zip(writers, real))
        if hasattr(space, "low"):
            box = BoxWriter(space, self.capacity)
            self.image_shapes += [space.shape] if box.image else []
            if box.carries_code:
                self.capacity += MAX_CODE_SIZE if box.image else box.parts.size
                return lambda code, real: box(code)
        elif type(space).__name__ not in DISCRETE_SPACES:
            return lambda code, real: real
        part = LevelWriter(space)
        self.discrete_parts.append(part)
        return lambda code, real: self._write_discrete(part, code, real)

    def _write_discrete(self, part: LevelWriter, code: np.ndarray, real: Any) -> Any:
        if self.capacity:  # it may be a mask of the legal actions, which must stay valid
            return real
        return part(int(code[self.code_part] * self.levels) if part is self.widest_part else None)


def reduce_images(images: Any) -> Any:
    """Return the middle of each band in each channel, for a tensor of [N, C, H, W]."""
    rows, columns = (
        [(2 * band + 1) * side // (2 * MAX_CODE_SIZE) for band in range(MAX_CODE_SIZE)]
        for side in images.shape[-2:]
    )
    return _ends(images[:, :, rows, columns], KEPT_CHANNELS).flatten(1)


def reduce_vectors(vectors: Any) -> Any:
    """Return the first and last columns of a tensor of [N, D]. The newest of a stack is there."""
    return _ends(vectors, KEPT_COLUMNS)


def _ends(tensor: Any, count: int) -> Any:
    if tensor.shape[1] <= 2 * count:
        return tensor
    return tensor[:, [*range(count), *range(-count, 0)]]
