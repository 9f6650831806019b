"""What an image model is checked on when the recipe has no samples: a few pictures that are drawn here.

Noise cancels out in a filter, so it shows neither a photograph's activations nor their overflow. These have
even areas, edges at every scale and fine texture. They also calibrate, and so decide an artifact's bytes. For
that reason they are made with arithmetic alone: a sine, a power or an FFT rounds differently on each machine.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from weightsmith.tensors.tensor import Array

# Red, green and blue, from 0 to 1.
Colour = tuple[float, float, float]


@dataclass(frozen=True)
class _Scene:
    """Shapes that cover each other, before a background that fades from top to bottom."""

    height: int
    width: int
    top: Colour
    bottom: Colour
    shapes: int
    # The range of the shapes' brightness, and how far each channel may be from it.
    brightness: tuple[float, float]
    saturation: float
    # The strength of the texture that lies over everything.
    texture: float


# Every other one leads a batch of two and decides its shape, so those are both wide and tall.
_SCENES = {
    "daylight": _Scene(360, 480, (0.45, 0.65, 0.95), (0.25, 0.35, 0.12), 250, (0.15, 0.8), 0.15, 0.07),
    "night": _Scene(360, 480, (0.0, 0.0, 0.03), (0.05, 0.04, 0.03), 60, (0.0, 0.14), 0.03, 0.015),
    "room": _Scene(480, 360, (0.85, 0.78, 0.66), (0.4, 0.26, 0.16), 120, (0.1, 0.9), 0.1, 0.04),
    "snow": _Scene(384, 384, (1.0, 1.0, 1.0), (0.95, 0.96, 0.98), 12, (0.9, 1.0), 0.01, 0.01),
    "toys": _Scene(288, 512, (1.0, 0.05, 0.05), (0.05, 0.1, 1.0), 150, (0.4, 0.6), 1.5, 0.04),
    "foliage": _Scene(512, 288, (0.3, 0.5, 0.15), (0.08, 0.2, 0.05), 900, (0.1, 0.55), 0.12, 0.12),
    "print": _Scene(480, 360, (0.97, 0.97, 0.95), (0.9, 0.9, 0.88), 40, (0.0, 0.2), 0.0, 0.015),
    "sunset": _Scene(320, 480, (0.25, 0.2, 0.5), (1.0, 0.6, 0.15), 30, (0.0, 0.5), 0.2, 0.05),
}
PICTURES = tuple(_SCENES)
# Those with something to see. "print" has large white and black areas, so they too reach both ends.
CLEAR_PICTURES = tuple(name for name in PICTURES if name not in ("night", "snow"))


@cache
def picture(name: str) -> Array:
    """One of PICTURES, as 8-bit height, width and RGB. Don't change it: all callers share it."""
    scene = _SCENES[name]
    random = np.random.RandomState(PICTURES.index(name))
    depth = (np.arange(scene.height) / scene.height)[:, None, None]
    background = (1 - depth) * np.array(scene.top) + depth * np.array(scene.bottom)
    pixels = np.repeat(background, scene.width, axis=1)
    for _ in range(scene.shapes):
        _draw_shape(pixels, scene, random)
    pixels += scene.texture * _texture(scene.height, scene.width, random)
    return np.asarray(np.rint(pixels.clip(0, 1) * 255), np.uint8)


def _draw_shape(pixels: Array, scene: _Scene, random: np.random.RandomState) -> None:
    """Paint a slanted ellipse or box that is lit from one side. As in a photograph, most are small."""
    row, column, size, aspect, slant, corners, light, *tint = random.random_sample(10)
    row, column = row * scene.height, column * scene.width
    half_height = 3 / (0.03 + 0.5 * size)
    half_width = half_height * (0.3 + 1.4 * aspect)
    reach = half_height + half_width
    top, left = max(int(row - reach), 0), max(int(column - reach), 0)
    patch = pixels[top : int(row + reach) + 1, left : int(column + reach) + 1]

    down = (np.arange(patch.shape[0])[:, None] + top - row) / half_height
    across = (np.arange(patch.shape[1]) + left - column) / half_width + (slant - 0.5) * down
    distance = down * down + across * across
    if corners < 0.5:
        distance = np.maximum(down * down, across * across)
    # The edge fades over about a pixel, as it does behind a lens.
    cover = ((1 - distance) * half_height / 2).clip(0, 1)[..., None]

    darkest, brightest = scene.brightness
    colour = darkest + (brightest - darkest) * light + scene.saturation * (2 * np.array(tint) - 1)
    shading = (brightest - darkest) * 0.15 * across[..., None]
    patch += cover * (colour.clip(0, 1) + shading - patch)


def _texture(height: int, width: int, random: np.random.RandomState) -> Array:
    """Noise that is as strong in each octave, as a photograph is, and mostly grey."""
    sizes = [(height, width)]
    while min(sizes[-1]) > 4:
        sizes.append((sizes[-1][0] // 2 + 1, sizes[-1][1] // 2 + 1))
    texture = np.zeros((*sizes[-1], 3))
    for rows, columns in reversed(sizes):
        texture = _doubled(_doubled(texture).swapaxes(0, 1)).swapaxes(0, 1)[:rows, :columns]
        texture += random.random_sample((rows, columns, 1)) - 0.5
        if rows < height // 4:
            texture += 0.5 * (random.random_sample((rows, columns, 3)) - 0.5)
    return texture


def _doubled(values: Array) -> Array:
    """Twice as many rows, each the mean of two neighbours."""
    repeated = np.repeat(values, 2, axis=0)
    following = np.concatenate([repeated[1:], repeated[-1:]])
    return np.asarray((repeated + following) / 2)
