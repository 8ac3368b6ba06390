"""Images in a folder for each class."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import datasets
import numpy
import torch
from PIL import Image
from transformers import AutoImageProcessor, ViTImageProcessorPil

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint.paths import local_path
from lightning_memopt.recipes import hub, pixels
from lightning_memopt.recipes.data import PreparedData

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
_SAMPLE_CLASSES = ["horizontal", "vertical"]


class ImageData(PreparedData):
    """Without a `path` the images are drawn stripes. Without a `processor` they are resized and scaled as for ViT."""

    suffixes = _SUFFIXES

    def __init__(
        self,
        path: str | None = None,
        processor: str | None = None,
        *,
        image_size: int | None = None,
        batch_size: int = 16,
        num_workers: int = 0,
        validation_path: str | None = None,
        validation_share: float = 0.05,
        cache_dir: str | None = None,
    ) -> None:
        super().__init__(path, validation_path, validation_share, batch_size, cache_dir)
        self.image_size, self.num_workers, self._processor_name = image_size, num_workers, processor
        self.classes = _SAMPLE_CLASSES if path is None else []  # known once `path` is loaded
        self._levels: pixels.Levels = []  # likewise

    @cached_property
    def processor(self) -> Any:
        size = {"size": {"height": self.image_size, "width": self.image_size}} if self.image_size else {}
        if self._processor_name is None:
            return ViTImageProcessorPil(**size)
        with hub.loading("data.processor", self._processor_name) as source:
            return AutoImageProcessor.from_pretrained(source, backend="pil", **size)

    def example_batch(self) -> dict[str, torch.Tensor]:
        [values] = self.processor([Image.new("RGB", (64, 64))])["pixel_values"]
        labels = torch.zeros(self.batch_size, dtype=torch.int64)
        return {"pixel_values": torch.zeros(self.batch_size, *values.shape), "labels": labels}

    def collator(self) -> Callable[[list[dict[str, Any]]], dict[str, torch.Tensor]]:
        return partial(_processed, self.processor)

    def load(self, path: str | None) -> datasets.Dataset:
        features = {"file": datasets.Value("string"), "label": datasets.Value("int64")}
        features["levels"] = datasets.List(datasets.List(datasets.Value("float64")))
        if path is None:
            return self.cached(partial(_draw_stripes, self._cache.absolute() / "stripes"), features, [])
        root = local_path(path)
        if not root.is_dir():
            raise MemOptError(f"{root} is not a folder. It must have a folder of images for each class.")
        # A shuffle that is the same on every node, so that the end, which is held out, has all classes.
        files = sorted(self.files(path), key=lambda file: hashlib.sha256(bytes(file.relative_to(root))).digest())
        _require_classes(root, files)
        # macOS spells accents in another form than Linux.
        names = [unicodedata.normalize("NFC", file.relative_to(root).parts[0]) for file in files]
        self.classes = self.classes or sorted(set(names))
        if len(self.classes) < 2:
            raise MemOptError(f"{root} needs a folder of images for each of two or more classes.")
        if strangers := set(names).difference(self.classes):
            raise MemOptError(f"{root} has the class {min(strangers)!r}, which the training images lack.")
        labels = {name: label for label, name in enumerate(self.classes)}

        def examples() -> Iterator[dict[str, Any]]:
            found = pixels.levels_of(files)  # a broken image stops the run now, and not hours into it
            levels = [known or own for known, own in zip_longest(self._levels, found)]
            for file, name in zip(files, names, strict=True):
                yield {"file": str(file.absolute()), "label": labels[name], "levels": levels}

        paths = [str(file.absolute()) for file in files]
        images = self.cached(examples, features, files, paths, self.classes, self._levels)
        self._levels = self._levels or images[0]["levels"]
        return images


def _require_classes(root: Path, files: list[Path]) -> None:
    places = sorted(file.relative_to(root).parts for file in files)
    if loose := [parts[0] for parts in places if len(parts) == 1]:
        raise MemOptError(f"{root / loose[0]} has no class. Put each image in a folder that is named for its class.")
    if splits := [parts[0] for parts in places if len(parts) > 2 and parts[0].lower() in ("train", "training")]:
        raise MemOptError(
            f"{root} seems to have a folder for each split. Set data.path={root / splits[0]}, and "
            "`data.validation_path` to the other."
        )


def _processed(processor: Any, examples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    images = (pixels.in_rgb(Path(example["file"]), example["levels"]) for example in examples)
    values = [processor(image, return_tensors="pt")["pixel_values"] for image in images]
    return {"pixel_values": torch.cat(values), "labels": torch.tensor([example["label"] for example in examples])}


def _draw_stripes(folder: Path) -> Iterator[dict[str, Any]]:
    folder.mkdir(parents=True, exist_ok=True)
    generator = numpy.random.default_rng(0)
    for number in range(200):
        horizontal = generator.integers(256, size=(32, 1, 3), dtype=numpy.uint8).repeat(32, axis=1)
        Image.fromarray(horizontal.swapaxes(0, number % 2)).save(file := folder / f"{number}.png")
        yield {"file": str(file), "label": number % 2, "levels": []}
