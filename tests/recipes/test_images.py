from pathlib import Path

import numpy
import pytest
import torch
from PIL import Image

from lightning_memopt import MemOptError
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
