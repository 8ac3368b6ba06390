"""Gives another trainer's checkpoint the names and the layout of the module that carries on from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from lightning_memopt.checkpoint import experts
from lightning_memopt.checkpoint.megatron import fitting, huggingface, names
from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.errors import CheckpointError, Notices, listed
from lightning_memopt.trainer.optimizer_state import full_shape
from lightning_memopt.trainer.pretrained_names import PretrainedNames

KeyMap = Mapping[str, str | None] | Callable[[str], str | None]


@dataclass(frozen=True)
class Fitter:
    model: nn.Module
    notices: Notices
    key_map: KeyMap | None = None

    def fitted(self, state: LogicalState) -> tuple[LogicalState, list[str]]:
        """Also returns the base model's tensors, if the checkpoint is an adapter's and so leaves them out."""
        state = _renamed(state if Args.of_state(state) is None else self._from_megatron(state), self.rename)
        state = experts.stacked(state, dict(self.model.named_parameters()))
        for caveat in state.all_caveats:
            self.notices.say(caveat, caveat)
        if "loops" in state.trainer:  # a LightningModule's own names
            return state, []
        if others := state.other_tensors:
            self.notices.say("other tensors", f"The checkpoint's tensors under {listed(others)} are not loaded.")
        known = PretrainedNames(self.model)
        prefix = known.prefix_for(state.weights) if self.key_map is None else ""
        base = known.base_of([prefix + name for name in state.weights])
        return _renamed(state, lambda name: known.with_adapter_name(prefix + name)), base

    def rename(self, name: str) -> str | None:
        if callable(self.key_map):
            return self.key_map(name)
        prefixes = [prefix for prefix in self.key_map or () if name.startswith(prefix)]
        if not self.key_map or not prefixes:
            return name
        replacement = self.key_map[prefix := max(prefixes, key=len)]
        return None if replacement is None else replacement + name.removeprefix(prefix)

    def _from_megatron(self, state: LogicalState) -> LogicalState:
        pretrained = fitting.pretrained_models(self.model)
        if not pretrained:
            embeddings = {self.rename(name) for name in state.weights if names.EMBEDDING.fullmatch(name)}
            live = [weight for name, weight in self.model.named_parameters() if name in embeddings]
            return fitting.with_vocabulary(state, full_shape(live[0])[0]) if live else state
        chosen = list(pretrained)
        if self.key_map is not None:
            probe = next(iter(huggingface.converted(state)[0].weights))
            chosen = [prefix for prefix in pretrained if self.rename(probe) == prefix + probe]
        if len(chosen) != 1:  # `key_map` has to sort it out
            return huggingface.converted(state)[0]
        [prefix] = chosen
        live_config = pretrained[prefix].config.to_dict()
        state, config = huggingface.converted(fitting.with_vocabulary(state, live_config["vocab_size"]))
        for difference in fitting.compare_configs(config, live_config):
            self.notices.say(difference, f"The model has {difference}, so it computes something else.")
        return _renamed(state, lambda name: prefix + name) if self.key_map is None else state


def _renamed(state: LogicalState, rename: Callable[[str], str | None]) -> LogicalState:
    def keys(entries: Mapping[str, Any]) -> dict[str, Any]:
        renamed: dict[str, Any] = {}
        for name, value in entries.items():
            if (new := rename(name)) is not None and renamed.setdefault(new, value) != value:
                raise CheckpointError(
                    f"`key_map` gives the name {new} to {listed(n for n in entries if rename(n) == new)}."
                )
        return renamed

    for optimizer in state.optimizers:  # which may know a parameter by another name than the weights do
        keys({name: name for name in optimizer.state} if optimizer.has_names else {})
    optimizers = [optimizer.renamed(rename) for optimizer in state.optimizers]
    return replace(state, weights=keys(state.weights), extra_state=keys(state.extra_state), optimizers=optimizers)
