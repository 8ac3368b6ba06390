"""Finds where in a LightningModule the weights of a Hugging Face checkpoint belong."""

from collections.abc import Collection
from typing import Any

from torch import nn

from lightning_memopt.errors import CheckpointError, listed


class PretrainedNames:
    """Knows the module's tensors by the names that Hugging Face's libraries save them under."""

    def __init__(self, model: nn.Module) -> None:
        self._live = list(model.state_dict(keep_vars=True))
        self._adapters = _adapters(model)
        # PEFT saves `lora_A.default.weight` as `lora_A.weight`.
        self._of_adapters: dict[str, str] = {}
        for prefix, adapter in self._adapters.items():
            for name in self._live:
                if name.startswith(prefix) and f".{adapter}." in (inner := f".{name.removeprefix(prefix)}."):
                    plain = inner.replace(f".modules_to_save.{adapter}.", ".").replace(f".{adapter}.", ".")
                    self._of_adapters[prefix + plain[1:-1]] = name

    def prefix_for(self, saved: Collection[str]) -> str:
        """Returns the prefix of the submodule that has the most of the saved names, if it has over half."""
        known = {*self._live, *self._of_adapters}
        votes: dict[str, int] = {}
        for name in known:
            for start in (0, *(at + 1 for at, letter in enumerate(name) if letter == ".")):
                if name[start:] in saved:
                    votes[name[:start]] = votes.get(name[:start], 0) + 1
        most = max(votes.values(), default=0)
        best = sorted(prefix for prefix, count in votes.items() if count == most and 2 * count > len(saved))
        if len(best) > 1 and best[0]:
            raise CheckpointError(
                f"The checkpoint fits {listed(prefix[:-1] for prefix in best)} alike. "
                f"Choose with key_map={{'': '{best[0]}'}}."
            )
        return best[0] if best else ""

    def with_adapter_name(self, name: str) -> str:
        return self._of_adapters.get(name, name)

    def base_of(self, saved: Collection[str]) -> list[str]:
        """Returns the tensors of each PEFT model that its adapter's file leaves out, if `saved` is of such a file."""
        used = [name for name in saved if name in self._of_adapters]
        owners = tuple(prefix for prefix in self._adapters if any(name.startswith(prefix) for name in used))
        adapted = set(self._of_adapters.values())
        return [name for name in self._live if name.startswith(owners) and name not in adapted]


def _adapters(model: nn.Module) -> dict[str, str]:
    """Returns the prefix of each PEFT model, with the name of its active adapter."""
    found: dict[str, str] = {}
    for name, module in model.named_modules():
        if hasattr(module, "peft_config") and not f"{name}.".startswith(tuple(found)):
            active: Any = module.active_adapters  # a method where transformers has added the adapter
            found[f"{name}.".lstrip(".")] = (active() if callable(active) else active)[0]
    return found
