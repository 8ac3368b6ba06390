import struct
import zlib
from pathlib import Path

import numpy
import pytest
import torch
from PIL import Image

from lightning_memopt import MemOptError
from lightning_memopt.recipes import pixels
from lightning_memopt.recipes.images import ImageData

GREYS = numpy.arange(0, 256, 16, dtype=numpy.uint8).reshape(4, 4)
PICTURE = Image.fromarray(GREYS)


def save(name, image=PICTURE, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image.save(name, **options)


def test_images_as_cameras_and_editors_save_them():
    turned = Image.Exif()
    turned[0x0112] = 3  # upside down
    save("my photos/été/grey.PNG")
    save("my photos/été/more/turned.png", PICTURE.rotate(180), exif=turned)
    save("my photos/été/deep.tif", Image.fromarray(GREYS.astype(numpy.uint16) * 257))
    save("my photos/cat/alpha.png", PICTURE.convert("RGBA"))
    save("my photos/cat/palette.gif")
    Path("my photos/cat/.DS_Store").touch()
    data = ImageData("my photos", image_size=4, batch_size=5, validation_path="my photos")
    [batch] = data.train_dataloader()
    assert data.classes == ["cat", "été"] and sorted(batch["labels"].tolist()) == [0, 0, 1, 1, 1]
    torch.testing.assert_close(batch["pixel_values"], (torch.tensor(GREYS) / 127.5 - 1).expand(5, 3, 4, 4))
    assert all(tensor.shape == batch[name].shape for name, tensor in data.example_batch().items())


def greys_of(**images):
    for name, image in images.items():
        save(f"photos/{name}/1.{'tif' if image.mode in 'IF' else 'png'}", image)
    data = ImageData("photos", image_size=4)
    batch = data.collator()(list(data.load("photos")))
    greys = (batch["pixel_values"].mean(1) + 1) * 127.5
    return {data.classes[label]: grey.numpy() for label, grey in zip(batch["labels"], greys, strict=True)}


def transparent_where_black(image):
    image.info["transparency"] = 0
    return image


BLACK, WHITE, SHARES = 0 * GREYS, 0 * GREYS + 255, GREYS / 255
KINDS = {
    "dark ink": (numpy.dstack([BLACK] * 3 + [255 - GREYS]), GREYS),
    "grey with alpha": (numpy.dstack([BLACK, 255 - GREYS]), GREYS),
    "white ink": (numpy.dstack([WHITE] * 3 + [GREYS]), GREYS),
    "palette": (transparent_where_black(PICTURE.convert("P")), numpy.where(GREYS, GREYS, 255)),
    "16 bits": ((SHARES * 65535).astype(numpy.uint16), GREYS),
    "12 bits in 16": ((SHARES * 4095).astype(numpy.uint16), GREYS),
    "8 bits in 16": (GREYS.astype(numpy.uint16), GREYS),
    "32 bits": ((SHARES * 65535).astype(numpy.int32), GREYS),
    "floats to 1": (SHARES.astype(numpy.float32), GREYS),
    "floats to 255": (GREYS.astype(numpy.float32), GREYS),
    "floats around 0": (((GREYS / 120.0 - 1) * 3).astype(numpy.float32), GREYS / 240 * 255),
    "kelvin": ((GREYS / 16 + 290).astype(numpy.float32), GREYS / 240 * 255),
    "-9999 for no data": (numpy.where(GREYS, SHARES, -9999).astype(numpy.float32), GREYS),
    "floats with gaps": (numpy.where(GREYS, SHARES, numpy.nan).astype(numpy.float32), GREYS),
}


@pytest.mark.parametrize("kind", KINDS)
def test_transparent_and_deep_images_are_the_pictures_that_they_show(kind):
    stored, expected = KINDS[kind]
    image = stored if isinstance(stored, Image.Image) else Image.fromarray(stored)
    numpy.testing.assert_allclose(greys_of(deep=image, plain=PICTURE)["deep"], expected, atol=1.01)


def test_deep_images_share_a_scale_unless_one_would_be_black():
    scales = {"bright": 257, "dark": 16, "other scale": 1}
    greys = greys_of(**{name: Image.fromarray(GREYS.astype(numpy.uint16) * scale) for name, scale in scales.items()})
    assert {name: round(float(each.max())) for name, each in greys.items()} == {
        "bright": 240,
        "dark": 15,
        "other scale": 240,
    }


def png_in_16_bits(values):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", 4, 4, 16, {3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    rows = b"".join(b"\0" + row.tobytes() for row in values.astype(">u2"))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("white", [255, 4095, 65535])
@pytest.mark.parametrize("alpha", [[], [BLACK + 65535.0]], ids=["rgb", "rgba"])
def test_colours_in_16_bits(white, alpha):
    colours = numpy.dstack([GREYS, GREYS.T, BLACK])
    Path("a.png").write_bytes(png_in_16_bits(numpy.dstack([(colours / 255 * white).round(), *alpha])))
    numpy.testing.assert_array_equal(pixels.in_rgb(Path("a.png"), pixels.levels_of([Path("a.png")])), colours)


def test_a_hot_pixel_darkens_no_image_and_one_beyond_the_training_range_is_not_clipped():
    values = numpy.arange(1024, dtype=numpy.uint16).reshape(32, 32)
    save("hot.png", Image.fromarray(numpy.where(values == 5, 65535, values).astype(numpy.uint16)))
    assert pixels.levels_of([Path("hot.png")]) == [[0, 1023], []]
    save("wide.tif", PICTURE.convert("F"))
    numpy.testing.assert_array_equal(pixels.in_rgb(Path("wide.tif"), [[], [0, 1]]), PICTURE.convert("RGB"))


def test_what_is_held_out_has_every_class():
    for number in range(60):
        save(f"photos/{number // 20}/{number}.png")
    [batch] = ImageData("photos", image_size=4, validation_share=0.25).val_dataloader()
    assert len(batch["labels"]) == 15 and set(batch["labels"].tolist()) == {0, 1, 2}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "photos is not a folder"),
        (["photos/a/1.png", "photos/2.png"], "photos/2.png has no class"),
        (["photos/a/1.png"], "two or more classes"),
        (["photos/train/a/1.png", "photos/val/a/1.png"], "Set data.path=photos/train"),
        (["photos/a/1.png", "photos/b/cut.jpg"], "photos/b/cut.jpg cannot be read"),
        (["photos/a/1.png", "photos/b/1.png", "val/c/1.png"], "val has the class 'c'"),
    ],
)
def test_a_wrong_folder_is_named(names, message):
    for name in names:
        save(name)
        if "cut" in name:
            Path(name).write_bytes(Path(name).read_bytes()[:-10])
    with pytest.raises(MemOptError, match=message):
        ImageData("photos", validation_path="val").prepare_data()
