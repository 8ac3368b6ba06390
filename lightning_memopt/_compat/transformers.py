"""The steps of `save_pretrained` that decide which tensors are written, and under which names."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from lightning_memopt._compat.scoped import new_attributes


def saves_its_state_dict(model: Any) -> bool:
    """Others have a `save_pretrained` of their own, or it writes quantized weights, offloaded ones or only adapters."""
    own_ways = ("hf_quantizer", "hf_device_map", "_hf_peft_config_loaded")
    is_inherited = getattr(model.save_pretrained, "__func__", None) is PreTrainedModel.save_pretrained
    return is_inherited and not any(getattr(model, name, None) for name in own_ways)


def as_without_adapters(model: Any) -> AbstractContextManager[None]:
    """After `add_adapter`, `save_pretrained` would write the adapter's configuration in place of the model's."""
    return new_attributes(model, _hf_peft_config_loaded=False)


def worth_saving(model: Any, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Leaves out the aliases of tied weights, and what the model computes anew."""
    ignored = model._keys_to_ignore_on_save or ()
    kept = {name: value for name, value in state_dict.items() if name not in ignored}
    return remove_tied_weights_from_state_dict(kept, model)


def in_published_format(model: Any, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes what `from_pretrained` renames, splits or fuses, such as the experts of a layer."""
    return revert_weight_conversion(model, dict(state_dict))
