"""The trained model as a folder that `from_pretrained` opens."""

import itertools
import json
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import lightning as L
from torch import nn

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint import folders
from lightning_memopt.checkpoint.atomic import atomic_write, partial_path
from lightning_memopt.checkpoint.paths import as_path, is_local
from lightning_memopt.errors import MemOptWarning
from lightning_memopt.inputs import model_files
from lightning_memopt.inputs.listing import file_id
from lightning_memopt.recipes.ranks import together
from lightning_memopt.waiting import waiting

_COMPANIONS = ("tokenizer", "processor", "image_processor")


class ExportPretrained(L.Callback):
    """When `fit` ends, rank 0 writes the model and its tokenizer or processor to `folder`, unless that is `None`.

    The model is the LightningModule if it has a `save_pretrained`, or else its one submodule that has. The others are
    the attributes `tokenizer`, `processor` and `image_processor` of the module and of the DataModule.
    """

    def __init__(self, folder: str | None = None) -> None:
        self.folder = None if folder is None else as_path(folder)

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Whatever would keep the model from being written is better known now."""
        if folder := self.folder:
            _model_in(pl_module)
            together(lambda: _require_writable(folder, pl_module) if trainer.is_global_zero else None)

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """The strategy has been torn down, so weights that were partitioned or split are whole again."""
        if folder := self.folder:
            owners = (getattr(trainer, "datamodule", None), pl_module)
            companions = [getattr(owner, name, None) for owner in owners for name in _COMPANIONS]
            parts = [_model_in(pl_module), *(each for each in companions if hasattr(each, "save_pretrained"))]
            with waiting(f"the export to {folder}" if trainer.is_global_zero else None):
                together(lambda: _write(folder, parts) if trainer.is_global_zero else None)
            if trainer.is_global_zero:
                print(f"\nExported the model to {folder}")


def _model_in(module: nn.Module) -> nn.Module:
    def outermost(module: nn.Module) -> list[nn.Module]:
        if hasattr(module, "save_pretrained"):
            return [module]
        return [model for child in module.children() for model in outermost(child)]

    if len(models := outermost(module)) != 1:
        raise MemOptError(
            f"`export_dir` needs one Hugging Face model, and {type(module).__name__} holds {len(models)}. "
            "Give it a method `save_pretrained(folder)`, or set export_dir=null."
        )
    return models[0]


def _require_writable(folder: Path, module: nn.Module) -> None:
    for model in module.modules() if is_local(folder) else ():
        is_from_there = (source := getattr(model, "name_or_path", None)) and file_id(Path(source)) == file_id(folder)
        if is_from_there and not all(each.requires_grad for each in model.parameters()):
            raise MemOptError(
                f"export_dir={folder} holds the base of this model, whose frozen weights are needed to resume it or "
                "to use its adapters. Export to another folder."
            )
    with _staging(folder):
        with atomic_write(probe := partial_path(folder / "probe")):
            pass
        folders.remove(probe)


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    try:
        if not is_local(folder):
            with tempfile.TemporaryDirectory() as temporary:
                yield Path(temporary)
            return
        (staged := partial_path(folder / "export")).mkdir(parents=True)
        folders.remove_abandoned(folder)
        try:
            yield staged
        finally:
            folders.discard(staged)
    except Exception as error:  # `safetensors` has a kind of its own for a full disk
        raise MemOptError(f"export_dir={folder} cannot be written: {error}") from error


def _write(folder: Path, parts: list[Any]) -> None:
    """An earlier export is replaced only once the new one is whole. Meanwhile `folder` opens as neither."""
    with _staging(folder) as staged:
        for part in parts:
            _save(part, staged)
        names = {file.relative_to(staged).as_posix() for file in staged.rglob("*") if file.is_file()}
        for name in sorted(model_files.of_saved_model(folder), key=_is_entry, reverse=True):
            _remove(folder, name)
        # `from_pretrained` would mix in any other file of these parts.
        replaced = [part for part in model_files.PARTS if any(map(part.fullmatch, names))]
        for name in sorted(names | model_files.names_in(folder, *replaced)):
            _set_aside(folder / name)
        with atomic_write(folder / model_files.MANIFEST) as manifest:
            manifest.write(json.dumps(sorted(names)).encode())
        for name in sorted(names, key=_is_entry):
            _move(staged / name, folder / name)


def _is_entry(name: str) -> bool:
    return bool(model_files.ENTRY.fullmatch(name))


def _remove(folder: Path, name: str) -> None:
    """Also the folders that it leaves empty. What a link among them leads to is not the export's."""
    inner = [folder / str(each) for each in Path(name).parents[:-1]]
    if any(each.is_symlink() for each in inner) or (folder / name).is_dir():
        return
    folders.remove(folder / name)
    with suppress(OSError):
        for each in inner if is_local(folder) else ():
            each.rmdir()


def _set_aside(file: Path) -> None:
    if file.is_file():
        names = (file.with_name(f"{file.name}.orig{number or ''}") for number in itertools.count())
        folders.move(file, aside := next(name for name in names if not name.exists()))
        warnings.warn(f"{file} was no export's and in this one's way. It is now {aside}.", MemOptWarning, stacklevel=1)


def _move(file: Path, destination: Path) -> None:
    if is_local(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        file.replace(destination)
        return
    with file.open("rb") as contents, atomic_write(destination) as copy:
        shutil.copyfileobj(contents, copy)


def _save(part: Any, folder: Path) -> None:
    if getattr(part, "peft_config", None) and not isinstance(part, L.LightningModule):
        from lightning_memopt.recipes.merging import save_with_adapters

        save_with_adapters(part, folder)
    elif "transformers" in sys.modules:  # the user's own module needs none, and importing it takes memory
        from lightning_memopt.recipes.pretrained import save_pretrained

        save_pretrained(part, folder)
    else:
        part.save_pretrained(folder)
