"""Image files of any depth and transparency as 8-bit RGB."""

import math
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION

from lightning_memopt import MemOptError
from lightning_memopt.inputs.listing import reading

# The values of black and white in the images of more than 8 bits: for those of integers, and for those of floats.
Levels = list[list[float]]

_WHITES = {False: (1, 255, 1023, 4095, 16383, 65535), True: (1, 255)}  # a camera of 10 to 14 bits saves them in 16
_NEARLY_BLACK = 1 / 128
_NEARLY_WHITE = 224
_IN_16_BITS = re.compile(r"RGB[AX]?;16[BLN]")
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def levels_of(files: Iterable[Path]) -> Levels:
    """Decodes each file. The images share their levels, so that a dark one stays darker than a bright one."""
    extremes: Levels = [[], []]
    for _, values in map(_opened, files):
        if values is not None:
            known = [*extremes[_is_float(values)], *_extremes(values)]
            extremes[_is_float(values)] = [min(known), max(known)]
    return [each and _levels(each[0], each[1], bool(is_float)) for is_float, each in enumerate(extremes)]


def in_rgb(file: Path, levels: Levels) -> Image.Image:
    image, values = _opened(file)
    if values is not None:
        image = _in_8_bits(image, values, levels[_is_float(values)])
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    on_white = _on("white", image)
    is_lost = numpy.asarray(on_white).min() > _NEARLY_WHITE and numpy.asarray(image)[..., 3].any()
    return _on("black", image) if is_lost else on_white


def _opened(file: Path) -> tuple[Image.Image, numpy.ndarray | None]:
    """Returns the upright image, and its grey or colour values if they have more than 8 bits."""
    try:
        with reading(file), Image.open(file) as stored:
            has_low_bytes = stored.mode.startswith("RGB") and any(
                _IN_16_BITS.search(str(tile.args)) for tile in stored.tile
            )
            tags = getattr(stored, "tag_v2", {})
            if tags.get(PLANAR_CONFIGURATION) == 2 and stored.mode.startswith("RGB") and tags[BITSPERSAMPLE][0] > 8:
                raise ValueError("Pillow misreads 16-bit colours in separate planes. Save them interleaved")
            image = ImageOps.exif_transpose(stored)
            if has_low_bytes:
                return image, (numpy.asarray(image, numpy.uint16) << 8 | _low_bytes(file))[..., :3]
    except (SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise MemOptError(f"{file} cannot be read: {error}.") from error
    return image, numpy.asarray(image) if image.mode.startswith(("I", "F")) else None


def _low_bytes(file: Path) -> numpy.ndarray:
    """Pillow keeps only the high byte of a 16-bit colour. Told of the other byte order, it keeps the low one."""

    def swapped(args: Any) -> Any:
        return args[:-1] + _OTHER_BYTE[args[-1]] if isinstance(args, str) else (swapped(args[0]), *args[1:])

    with Image.open(file) as stored:
        stored.tile = [tile._replace(args=swapped(tile.args)) for tile in stored.tile]
        return numpy.asarray(ImageOps.exif_transpose(stored))


def _is_float(values: numpy.ndarray) -> bool:
    return values.dtype.kind == "f"


def _extremes(values: numpy.ndarray) -> list[float]:
    """Leaves out one value far from all others at either end, such as a hot pixel's or -9999 for no data."""
    values = values[numpy.isfinite(values)]
    if not values.size:
        return [0.0, 0.0]
    lowest, highest = float(values.min()), float(values.max())
    if not (inner := values[(values > lowest) & (values < highest)]).size:
        return [lowest, highest]
    low, high = float(inner.min()), float(inner.max())
    far = 8 * (high - low) or math.inf
    is_hot = highest - high > far and (values == highest).mean() < 0.01
    return [low if lowest < 0 and low - lowest > far else lowest, high if is_hot else highest]


def _levels(lowest: float, highest: float, is_float: bool) -> list[float]:
    """Returns those of the least usual range that holds the values, unless they are far below its top."""
    for white in _WHITES[is_float]:
        if lowest >= 0 and highest <= white <= 4 * highest:
            return [0, white]
    return [lowest, highest] if highest > lowest else [min(lowest, 0), max(highest, 1)]


def _in_8_bits(image: Image.Image, values: numpy.ndarray, levels: list[float]) -> Image.Image:
    lowest, highest = _extremes(values)
    black, white = levels or (0, 0)
    if not _NEARLY_BLACK * (white - black) <= highest - black <= 2 * (white - black) or not levels:
        black, white = _levels(lowest, highest, _is_float(values))  # it is on another scale than the others
    scaled = numpy.nan_to_num((values.astype(numpy.float64) - black) / (white - black)).clip(0, 1)
    plain = Image.fromarray((255 * scaled).round().astype(numpy.uint8))
    if image.mode == "RGBA":
        plain.putalpha(image.getchannel("A"))
    elif "transparency" in image.info:
        plain.putalpha(Image.fromarray(numpy.atleast_3d(values != image.info["transparency"]).any(-1)))
    return plain


def _on(ground: str, image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image).convert("RGB")
