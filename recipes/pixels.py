"""Image files of any depth and transparency as 8-bit RGB."""

from collections.abc import Iterable
from pathlib import Path

import numpy
from PIL import Image, ImageOps

from lightning_memopt import MemOptError
from lightning_memopt.inputs.listing import reading

# The values of black and white in the images of more than 8 bits: for those of integers, and for those of floats.
Levels = list[list[float]]

_WHITES = (1, 255, 1023, 4095, 16383, 65535)  # a camera of 10, 12 or 14 bits saves them in 16
_NEARLY_BLACK = 1 / 128
_NEARLY_WHITE = 224


def levels_of(files: Iterable[Path]) -> Levels:
    """Decodes each file. The images share their levels, so that a dark one stays darker than a bright one."""
    extremes: Levels = [[], []]
    for image in filter(_is_deep, map(_opened, files)):
        known = [*extremes[image.mode == "F"], *_extremes(numpy.asarray(image))]
        extremes[image.mode == "F"] = [min(known), max(known)]
    return [each and _levels(*each) for each in extremes]


def in_rgb(file: Path, levels: Levels) -> Image.Image:
    if _is_deep(image := _opened(file)):
        image = _in_8_bits(image, levels[image.mode == "F"])
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    on_white = _on("white", image)
    is_lost = numpy.asarray(on_white).min() > _NEARLY_WHITE and numpy.asarray(image)[..., 3].any()
    return _on("black", image) if is_lost else on_white


def _opened(file: Path) -> Image.Image:
    try:
        with reading(file), Image.open(file) as stored:
            return ImageOps.exif_transpose(stored)
    except (SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise MemOptError(f"{file} cannot be read: {error}.") from error


def _is_deep(image: Image.Image) -> bool:
    """Pillow would clip these to the values from 0 to 255."""
    return image.mode.startswith(("I", "F"))


def _extremes(values: numpy.ndarray) -> list[float]:
    finite = values[numpy.isfinite(values)]
    return [float(finite.min(initial=0)), float(finite.max(initial=0))]


def _levels(lowest: float, highest: float) -> list[float]:
    """White is that of the least depth that holds the values, unless they are far below it."""
    white = next((white for white in _WHITES if highest <= white <= 4 * highest), highest)
    return [lowest, white if white > lowest else lowest + 1]


def _in_8_bits(image: Image.Image, levels: list[float]) -> Image.Image:
    values = numpy.asarray(image, dtype=numpy.float64)
    lowest, highest = _extremes(values)
    black, white = levels or _levels(lowest, highest)
    if highest - lowest < _NEARLY_BLACK * (white - black):  # it is on another scale than the others
        black, white = _levels(lowest, highest)
    scaled = numpy.nan_to_num((values - black) / (white - black)).clip(0, 1)
    grey = Image.fromarray((255 * scaled).round().astype(numpy.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _on(ground: str, image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image).convert("RGB")
