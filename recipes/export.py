"""The trained model as a folder that `from_pretrained` opens."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import lightning as L
from torch import nn

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint import folders
from lightning_memopt.checkpoint.atomic import atomic_write, partial_path
from lightning_memopt.checkpoint.paths import as_path, is_local
from lightning_memopt.recipes.ranks import together
from lightning_memopt.waiting import waiting

_COMPANIONS = ("tokenizer", "processor", "image_processor")
# `from_pretrained` starts from either, so an earlier export's must not stay beside the other.
_ENTRY_FILES = {Path("model.safetensors"), Path("model.safetensors.index.json")}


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
            together(lambda: _write(folder, []) if trainer.is_global_zero else None)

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


def _write(folder: Path, parts: list[Any]) -> None:
    """An earlier export is replaced only once the new one is whole. Other files in `folder` stay."""
    try:
        if is_local(folder):
            folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder if is_local(folder) else None, prefix=".partial-") as temporary:
            staged = Path(temporary)
            for part in parts:
                _save(part, staged)
            written = [file.relative_to(staged) for file in staged.rglob("*") if file.is_file()]
            (_move if is_local(folder) else _upload)(staged, written, folder)
    except Exception as error:  # `safetensors` has a kind of its own for a full disk
        raise MemOptError(f"export_dir={folder} cannot be written: {error}") from error


def _move(staged: Path, names: list[Path], folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).replace(folder / name)
    for name in () if _ENTRY_FILES.isdisjoint(names) else _ENTRY_FILES.difference(names):
        (folder / name).unlink(missing_ok=True)


def _upload(staged: Path, names: list[Path], folder: Path) -> None:
    """That takes long, so meanwhile the folder lacks the file that `from_pretrained` starts from."""
    with atomic_write(probe := partial_path(folder / "probe")):
        pass
    for path in (probe, *(folder / str(name) for name in _ENTRY_FILES if not _ENTRY_FILES.isdisjoint(names))):
        folders.remove(path)
    for name in sorted(names, key=_ENTRY_FILES.__contains__):
        with (staged / name).open("rb") as file, atomic_write(folder / str(name)) as copy:
            shutil.copyfileobj(file, copy)


def _save(part: Any, folder: Path) -> None:
    if "transformers" not in sys.modules:  # the user's own module needs none, and importing it takes memory
        part.save_pretrained(folder)
        return
    from lightning_memopt.recipes.pretrained import save_pretrained

    save_pretrained(part, folder)
