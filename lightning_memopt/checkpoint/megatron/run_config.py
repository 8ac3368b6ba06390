"""Megatron-Bridge keeps its settings in `run_config.yaml`, under the names of Megatron-Core's configs."""

from pathlib import Path
from typing import Any

import yaml

from lightning_memopt.checkpoint.files import FileRange, decoding, inside, reading
from lightning_memopt.errors import CheckpointError

NAME = "run_config.yaml"

_MAX_BYTES = 1 << 20
_OF_THE_OPTIMIZER = ("decoupled_lr", "apply_wd_to_qk_layernorm", "use_distributed_optimizer")
_SCALARS = (str, int, float, type(None))


class _Loader(yaml.SafeLoader):
    """Reads a Python object's tag as no more than its name."""


_Loader.add_multi_constructor("", lambda loader, tag, node: tag.rpartition(":")[2])


def arguments(folder: Path) -> dict[str, Any]:
    """Returns the settings as Megatron-LM's arguments, or none if the folder has no such file."""
    if not (path := inside(folder, NAME)).exists():
        return {}
    with reading(path):
        if (file := FileRange(path)).length > _MAX_BYTES:
            raise CheckpointError(f"it is larger than {_MAX_BYTES:,} bytes.")
        with decoding(path):
            try:
                config = yaml.load(file.read(), _Loader)
            except yaml.YAMLError as error:
                raise ValueError(getattr(error, "problem", error)) from error
        model = config["model"]
        model = (model.get("transformer") or {}) | model
        optimizer = config.get("optimizer") or {}
        settings = model | {name: optimizer[name] for name in _OF_THE_OPTIMIZER if name in optimizer}
        return _translated({str(name): _plain(value) for name, value in settings.items()})


def _plain(value: Any) -> Any:
    """An object is saved as a dict that names it. Nothing is followed further down, where aliases could multiply."""
    if isinstance(value, dict):
        value = value.get("_target_", "a dict")
    if isinstance(value, list):
        return [item if isinstance(item, _SCALARS) else "an object" for item in value]
    if isinstance(value, str) and value.replace("e-", "", 1).replace("e+", "", 1).isdecimal():  # 1e-5 is text to PyYAML
        return float(value)
    return value if isinstance(value, _SCALARS) else str(value)


def _translated(settings: dict[str, Any]) -> dict[str, Any]:
    args = {name: value for name, value in settings.items() if not name.startswith("_")}
    if "_target_" in settings:
        args["model_provider"] = settings["_target_"].rpartition(".")[2]
    if activation := args.get("activation_func"):
        args["activation_func"] = activation = activation.rpartition(".")[2]
        args["squared_relu"] = activation == "squared_relu"
        args["openai_gelu"] = activation in ("openai_gelu", "fast_gelu")
        args["bias_gelu_fusion"] = activation == "gelu" and bool(args.get("bias_activation_fusion"))
        if "gated_linear_unit" in args:
            args["swiglu"] = args["gated_linear_unit"] and activation == "silu"
    if args.get("num_query_groups"):
        args["group_query_attention"] = True
    if "share_embeddings_and_output_weights" in args:
        args["untie_embeddings_and_output_weights"] = not args["share_embeddings_and_output_weights"]
    if args.get("max_position_embeddings") is None and "seq_length" in args:
        args["max_position_embeddings"] = args["seq_length"]
    if "old_context_len" in args and "scale_factor" in args:  # the providers of Llama 3.1 and 3.2 in early releases
        args |= {"use_rope_scaling": True, "rope_scaling_factor": args["scale_factor"]}
    elif "rope_scaling" in args:
        args["use_rope_scaling"] = args["rope_scaling"]
    return args
