"""`memopt train`: builds a model, data and a Trainer from Hydra configs, and fits."""

import importlib.util
import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import hydra
import lightning as L
from hydra.errors import InstantiationException
from lightning.pytorch.utilities import disable_possible_user_warnings
from omegaconf import DictConfig

from lightning_memopt._scoped import attributes
from lightning_memopt.errors import ConfigurationError, MemOptError
from lightning_memopt.strategy.strategy import MemOptStrategy


def main(overrides: list[str]) -> None:
    # Lightning starts the other ranks from `__main__` and `sys.argv`, so both must describe this module.
    with (
        attributes(sys, argv=[__file__, *overrides]),
        attributes(sys.modules["__main__"], __spec__=importlib.util.find_spec(__name__)),
    ):
        _hydra_main()


@hydra.main(config_path="pkg://lightning_memopt.conf", config_name="train", version_base="1.3")
def _hydra_main(config: DictConfig) -> None:
    try:
        train(config)
    except MemOptError as error:  # Hydra would print a traceback
        message = "\n".join([f"memopt: {error}", *getattr(error, "__notes__", [])])
        sys.exit(message if os.environ.get("LOCAL_RANK", "0") == "0" else 1)


def train(config: DictConfig) -> None:
    _calm_down()
    if config.ckpt_path and "://" not in config.ckpt_path and config.ckpt_path != "last":  # noqa: SIM102
        if not Path(config.ckpt_path).exists():
            raise ConfigurationError(f"ckpt_path={config.ckpt_path} does not exist.")
    L.seed_everything(config.seed, verbose=False)
    callbacks = [_build(callback) for callback in config.callbacks.values() if callback]
    trainer: L.Trainer = _build(config.trainer, strategy=_build(config.strategy), callbacks=callbacks)
    trainer.fit(_build(config.model), datamodule=_build(config.data), ckpt_path=config.ckpt_path)

    checkpoint = _save_final_state(trainer)
    if trainer.is_global_zero:
        if isinstance(trainer.strategy, MemOptStrategy):
            print(f"\n{trainer.strategy.report()}")
        if checkpoint:
            print(f"\nSaved step {trainer.global_step}. Resume with ckpt_path={checkpoint}")


def _save_final_state(trainer: L.Trainer) -> Path | None:
    """`max_steps` can end a run between two of the callback's saves."""
    folder = getattr(trainer.checkpoint_callback, "dirpath", None)
    if folder is None:
        return None
    trainer.save_checkpoint(path := Path(folder, "last.ckpt"))
    return path


def _build(config: DictConfig, **extra: Any) -> Any:
    try:
        return hydra.utils.instantiate(config, _convert_="all", _partial_=True)(**extra)
    except InstantiationException as error:
        if isinstance(error.__cause__, ImportError) and "lightning_memopt.recipes" in config._target_:
            raise ConfigurationError("The recipes need the extra `lightning-memopt[recipes]`.") from error
        raise


def _calm_down() -> None:
    disable_possible_user_warnings()
    warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
    for name in ("lightning.pytorch", "lightning.fabric", "httpx", "httpx2"):
        logging.getLogger(name).setLevel(logging.WARNING)
    if importlib.util.find_spec("transformers"):
        from transformers.utils import logging as transformers_logging

        transformers_logging.set_verbosity_error()
        transformers_logging.disable_progress_bar()


if __name__ == "__main__":
    _hydra_main()
