"""Finds a parameter's group where the files list the groups' settings, but not their members."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning_memopt.checkpoint.megatron import names
from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.checkpoint.plain import Simplifier, loaded

Group = Mapping[str, Any]

_NO_SETTINGS = ("params", "param_names", "step")


def settings_of(group: Group) -> dict[str, Any]:
    """Which experts a rank has is no setting: once merged, it has them all."""
    settings = loaded(Simplifier()({key: value for key, value in group.items() if key not in _NO_SETTINGS}))
    return settings | ({"is_expert_parallel": False} if "is_expert_parallel" in settings else {})


class Groups:
    """Goes by Megatron's own rules, for weight decay and for the embeddings' rate. It knows no user's rule."""

    def __init__(self, saved: Sequence[Group], args: Args) -> None:
        self._args = args
        self._step = next(({"step": group["step"]} for group in saved if "step" in group), {})
        self._groups = list({repr(settings): settings for settings in map(settings_of, saved)}.values())
        kinds = {(group.get("wd_mult") == 0, self._is_decoupled(group)) for group in self._groups}
        self._follow_the_rules = len(kinds) == len(self._groups)

    def of(self, name: str, shape: Sequence[int]) -> tuple[Group, str]:
        """If the rules leave several, returns what those have in common, and a sentence that names the rest."""
        decays_anyway = self._args.get("apply_wd_to_qk_layernorm") and names.QK_NORM.fullmatch(name)
        is_vector = (len(shape) == 1 or name.endswith(".bias")) and not decays_anyway
        is_embedding = bool(names.EMBEDDING_OR_OUTPUT.fullmatch(name))
        left = _narrowed(self._groups, lambda group: group.get("wd_mult") == 0, is_vector)
        left = _narrowed(left, self._is_decoupled, is_embedding)
        if len(left) == 1 and self._follow_the_rules:
            return left[0] | self._step, ""
        left = left if self._follow_the_rules else self._groups
        common = {key: value for key, value in left[0].items() if all(group.get(key) == value for group in left)}
        differing = [{key: value for key, value in group.items() if key not in common} for group in left]
        return common | self._step, (
            "The checkpoint does not say which parameters are in which of its optimizer's groups, so these settings "
            f"of the groups are left out: {'; '.join(map(str, differing))}. Set them yourself."
        )

    def _is_decoupled(self, group: Group) -> bool:
        rate = self._args.get("decoupled_lr")
        has_its_rate = rate is not None and group.get("max_lr") == rate and not group.get("default_config", True)
        return bool(group.get("is_decoupled_lr")) or has_its_rate


def _narrowed(groups: list[dict[str, Any]], test: Callable[[Group], bool], wanted: bool) -> list[dict[str, Any]]:
    return [group for group in groups if test(group) == wanted] or groups
