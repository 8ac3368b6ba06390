"""The strategy's options, checked when it is built."""

import difflib
import importlib
import inspect
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_memopt._compat import importing
from lightning_memopt._compat.torch import CHUNKED_LOSS, INDUCTOR, ONNX_RUNTIME, PLANNER, RECOMPUTE
from lightning_memopt.blocks.discovery import Selector
from lightning_memopt.device import HOST, device_of
from lightning_memopt.device.budget import Budget
from lightning_memopt.device.footprint import MIB
from lightning_memopt.device.mounts import is_on_local_disk
from lightning_memopt.errors import ConfigurationError, Notices
from lightning_memopt.parallel.building import Building
from lightning_memopt.parallel.mesh import mesh_shape
from lightning_memopt.parallel.tensor.rules import Rule, parse
from lightning_memopt.parallel.zero import selection
from lightning_memopt.parallel.zero.deepspeed.keys import STAGE
from lightning_memopt.parallel.zero.deepspeed.user_config import flatten, requested_offload
from lightning_memopt.parallel.zero.settings import ZeroSettings

PathLike = str | os.PathLike[str]

_BUILT_IN_MEMORY = 64 * MIB
_LEVEL_VARIABLE = "ORTMODULE_MEMORY_OPT_LEVEL"
_LEVELS = {"0": "off", "1": "layer", "2": "layer"}
_WRAPPER = inspect.signature(nn.parallel.DistributedDataParallel).parameters
_ALSO_UNDER_ZERO = {"broadcast_buffers", "find_unused_parameters"}
_OVER_ALL_RANKS = {"ddp_comm_hook", "model_averaging_period", "process_group", "device_mesh"}


@dataclass(frozen=True)
class Options:
    engine: str = "auto"
    strict: bool = False
    layers: tuple[Selector, ...] | None = None
    recompute: str | None = None  # None if the user has not chosen
    chunked_loss: bool = True
    zero: ZeroSettings = field(default_factory=lambda: ZeroSettings(0))
    backend_reason: str | None = None
    sharded_checkpoints: bool = False
    cache_dir: Path | None = None
    tensor_parallel: int = 1
    tensor_parallel_plan: Mapping[str, Rule] | None = None
    memory_budget: Budget | None = None
    stage_is_open: bool = False  # else `zero.stage` is the user's choice, and not just the lowest that would do
    engine_is_chosen: bool = True  # by the user, or by `strict`
    autotunes: bool = False  # a block is on the engine only where that is faster, or where a budget needs it
    engine_fallback: str | None = None  # why "auto" could not be what it is by default
    chunked_loss_fallback: str | None = None

    @property
    def replaces_checkpointing(self) -> bool:
        """Whether the model's own gradient checkpointing is switched off in the blocks."""
        return self.recompute in ("selective", "layer") or (self.recompute is None and self.memory_budget is not None)

    def scratch_in(self, root: str) -> Path:
        """Returns where temporary files go, for a Trainer with this `default_root_dir`."""
        return self.zero.offload_path or (self.cache_folder if "://" in root else Path(root))

    @property
    def cache_folder(self) -> Path:
        if self.cache_dir:
            return self.cache_dir
        with importing("The default `cache_dir`"):
            import platformdirs

        return platformdirs.user_cache_path("lightning-memopt")

    def building(self, device: torch.device, processes: int, root: Path, notices: Notices) -> Building | None:
        """Returns None if the full model is to stay on each of the node's `processes` anyway."""
        zero, is_on_host = self.zero, device_of(device).is_host
        free = HOST.share(HOST.free(), processes)
        if self.memory_budget and is_on_host:
            free = max(self.memory_budget.bytes_on(device, processes) - HOST.in_use(), 0)
        if zero.offload_path and self.memory_budget:
            return Building([free // 2, zero.offload_path], zero.offload is not None, notices)
        if zero.offload_path and zero.offloads_weights(device):
            return Building([zero.offload_path], True, notices)
        if not (zero.shards_weights or self.tensor_parallel > 1) or (processes == 1 and is_on_host):
            return None
        if zero.offload_path:
            return Building([_BUILT_IN_MEMORY, zero.offload_path], False, notices)
        # A CPU's memory is what sharding is to spare, and beside a GPU it lies idle. `root` is often a network's.
        local = [*filter(is_on_local_disk, dict.fromkeys([root, Path(tempfile.gettempdir())]))]
        places: list[Path | int] = [_BUILT_IN_MEMORY, *local, free // 2] if is_on_host else [free // 2, *local]
        return Building(places + [root] * (root not in local), False, notices)

    def mesh_shape(self, devices: int, nodes: int) -> tuple[int, int, int]:
        """Returns the sizes of replicate, shard and tensor, with the groups that a budget may come to choose."""
        per_node = max(devices // nodes, 1)
        group_size = self.zero.group_size or ("node" if self.may_group_by_node(per_node, nodes) else None)
        return mesh_shape(devices, per_node, self.tensor_parallel, group_size)

    def may_group_by_node(self, per_node: int, nodes: int) -> bool:
        has_groups = nodes > 1 and per_node > self.tensor_parallel and per_node % self.tensor_parallel == 0
        return bool(has_groups and self.memory_budget and not self.zero.group_size and self.zero.backend == "torch")

    def with_backend(self, precision: str) -> "Options":
        backend, reason = selection.choose(self.zero, precision, self.tensor_parallel)
        return replace(self, zero=replace(self.zero, backend=backend), backend_reason=reason)

    def usable_on(self, device: str) -> "Options":
        """Resolves `engine="auto"`, and turns off a default that cannot work here. A user's choice raises instead."""
        options = self
        if self.engine == "auto":
            fallback = _obstacle_to_runtime() if device == "cpu" and not self.strict else None
            engine = "ort" if self.strict or (device == "cpu" and not fallback) else "torch"
            options = replace(options, engine=engine, engine_fallback=fallback, engine_is_chosen=self.strict)
            options = replace(options, autotunes=engine == "ort" and not self.strict)
        if self.chunked_loss and (fallback := CHUNKED_LOSS.obstacle()):
            options = replace(options, chunked_loss=False, chunked_loss_fallback=fallback)
        for feature, is_chosen in (
            (ONNX_RUNTIME, options.engine == "ort"),
            (INDUCTOR, options.engine == "inductor"),
            (RECOMPUTE, options.replaces_checkpointing),
            (PLANNER, options.memory_budget),
        ):
            if is_chosen:
                feature.require()
        return options


def _obstacle_to_runtime() -> str | None:
    for module in ("onnxruntime", "onnx", "platformdirs"):
        try:
            importlib.import_module(module)
        except ImportError:
            return f"{module} is not installed (the extra `lightning-memopt[cpu]` has it)"
    return ONNX_RUNTIME.obstacle()


def resolve(
    *,
    engine: str,
    strict: bool,
    layers: Selector | Sequence[Selector] | None,
    recompute: str | bool | None,
    chunked_loss: bool,
    zero_stage: int | None,
    zero_group_size: int | str | None,
    zero_backend: str | None,
    offload: str | None,
    offload_path: PathLike | None,
    tensor_parallel: int,
    tensor_parallel_plan: Mapping[str, Any] | None,
    memory_budget: float | str | None,
    sharded_checkpoints: bool,
    deepspeed_config: Mapping[str, Any] | PathLike | None,
    cache_dir: PathLike | None,
) -> Options:
    recompute = "off" if recompute is False else recompute  # as YAML reads a bare off
    _require_one_of("engine", engine, ("auto", "ort", "torch", "inductor"))
    _require_one_of("strict", strict, (False, True))
    _require_one_of("recompute", recompute, (None, "off", "selective", "layer"))
    _require_one_of("chunked_loss", chunked_loss, (True, False))
    _require_one_of("zero_stage", zero_stage, (None, 0, 1, 2, 3))
    _require_one_of("zero_backend", zero_backend, (None, "deepspeed", "torch"))
    _require_one_of("offload", offload, (None, "optimizer", "all"))
    _require_one_of("sharded_checkpoints", sharded_checkpoints, (False, True))
    budget = None if memory_budget is None else Budget.parse(memory_budget)
    config = _read_config(deepspeed_config)
    if zero_group_size not in (None, "node") and (type(zero_group_size) is not int or zero_group_size < 1):
        raise ConfigurationError(
            f'zero_group_size={zero_group_size!r} is not valid. Give a number of ranks, or "node".'
        )
    zero = _zero_settings(zero_stage, offload, _path("offload_path", offload_path), config, sharded_checkpoints)
    zero = replace(zero, backend=zero_backend, group_size=zero_group_size)
    if zero_group_size and not (zero.stage or (budget and zero_stage is None)):
        raise ConfigurationError("`zero_group_size` has no effect without ZeRO. Set `zero_stage` to 1, 2 or 3.")
    if offload_path and not (zero.offload or budget):
        raise ConfigurationError('`offload_path` has no effect by itself. Also set offload="optimizer" or "all".')
    _check_tensor_parallel(tensor_parallel, zero)
    return Options(
        engine=engine,
        strict=strict,
        layers=_selectors(layers),
        recompute=str(recompute) if recompute else _recompute_from_environment(),
        chunked_loss=chunked_loss,
        zero=zero,
        sharded_checkpoints=sharded_checkpoints,
        cache_dir=_path("cache_dir", cache_dir),
        tensor_parallel=tensor_parallel,
        tensor_parallel_plan=None if tensor_parallel_plan is None else parse(tensor_parallel_plan),
        memory_budget=budget,
        stage_is_open=zero_stage is None and STAGE not in flatten(config or {}),
    )


def without_wrapper_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """LightningCLI passes every default of DistributedDataParallel, which must not count as the user's choice."""
    return {name: value for name, value in arguments.items() if name not in _WRAPPER or value != _WRAPPER[name].default}


def only_for_ddp(arguments: Mapping[str, Any]) -> list[str]:
    """The arguments that would have no effect under ZeRO."""
    return [
        name
        for name, value in arguments.items()
        if value and (name.startswith(("ddp_comm", "model_averaging")) or name in _WRAPPER.keys() - _ALSO_UNDER_ZERO)
    ]


def check_ddp_arguments(arguments: Mapping[str, Any], options: Options, ddp_strategy: type) -> None:
    """DDPStrategy passes on what it does not know, so a misspelt option would fail late, or with one process never."""
    zero_stage = options.zero.stage
    of_strategy = set(inspect.signature(ddp_strategy).parameters) - {"kwargs"}
    of_wrapper = set(_WRAPPER) - {"module", "device_ids"}
    known = of_strategy | of_wrapper | set(inspect.signature(resolve).parameters)
    for name, value in arguments.items():
        if name not in known:
            guess = "".join(f" Did you mean `{match}`?" for match in difflib.get_close_matches(name, known, n=1))
            raise ConfigurationError(f"MemOptStrategy has no option `{name}`.{guess}")
        if zero_stage and name in only_for_ddp(arguments):
            raise ConfigurationError(
                f"`{name}` configures DistributedDataParallel, which zero_stage={zero_stage} replaces. "
                "Remove it, or set zero_stage=0."
            )
        if options.tensor_parallel > 1 and name in _OVER_ALL_RANKS and value:
            raise ConfigurationError(
                f"`{name}` would average over ranks that hold different parts under "
                f"tensor_parallel={options.tensor_parallel}. Remove it."
            )
    if not isinstance(arguments.get("timeout"), timedelta | None):
        raise ConfigurationError(f"timeout={arguments['timeout']!r} is not valid. Give a `datetime.timedelta`.")
    _require_one_of("start_method", arguments.get("start_method", "popen"), ("popen", "spawn", "fork", "forkserver"))


def _require_one_of(option: str, value: Any, allowed: Sequence[Any]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in allowed):  # True is not stage 1
        raise ConfigurationError(f"{option}={value!r} is not valid. Use one of {', '.join(map(repr, allowed))}.")


def _check_tensor_parallel(size: Any, zero: ZeroSettings) -> None:
    if type(size) is not int or size < 1:
        raise ConfigurationError(f"tensor_parallel={size!r} is not valid. Give the number of ranks that split a layer.")
    if selection.choose(zero, "", size)[0] == "deepspeed" and (need := selection.needs_torch(zero, size)):
        raise ConfigurationError(f'DeepSpeed cannot run {need}. Set zero_backend="torch".')


def _path(option: str, value: PathLike | None) -> Path | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise ConfigurationError(f"{option}={value!r} is not valid. Give the path of a folder, or None.")
    return None if value is None else Path(value).expanduser().absolute()


def _selectors(layers: Any) -> tuple[Selector, ...] | None:
    if layers is None:
        return None
    is_several = isinstance(layers, Sequence | set | frozenset) and not isinstance(layers, str)
    selectors = tuple(layers) if is_several else (layers,)
    if not selectors or not all(
        isinstance(selector, str) or (isinstance(selector, type) and issubclass(selector, nn.Module))
        for selector in selectors
    ):
        raise ConfigurationError(
            f'layers={layers!r} is not valid. Give module classes or name globs such as "model.layers.*", or None.'
        )
    return selectors


def _recompute_from_environment() -> str | None:
    level = os.environ.get(_LEVEL_VARIABLE, "").strip()
    if level and level not in _LEVELS:
        raise ConfigurationError(
            f"{_LEVEL_VARIABLE}={level!r} is not valid. Use 0 (off), or 1 or 2 (layer), or set `recompute`."
        )
    return _LEVELS.get(level)


def _read_config(config: Any) -> Mapping[str, Any] | None:
    if isinstance(config, str | os.PathLike):
        with importing("Reading `deepspeed_config`"):
            import hjson  # as DeepSpeed does, so its files may have comments and trailing commas

        try:
            data = Path(config).expanduser().read_bytes()
            if not (text := data.decode(json.detect_encoding(data))).strip():
                raise ValueError("it is empty")
            config = hjson.loads(text, object_pairs_hook=dict)
        except (OSError, ValueError, IndexError) as error:  # the last is Hjson's for a comment that never ends
            raise ConfigurationError(
                f"deepspeed_config={str(config)!r} is not a readable JSON file: {error}"
            ) from error
    if config is not None and not isinstance(config, Mapping):
        raise ConfigurationError(f"deepspeed_config={config!r} is not valid. Give a dict or the path of a JSON object.")
    return config


def _zero_settings(
    stage: int | None, offload: str | None, offload_path: Path | None, config: Mapping[str, Any] | None, sharded: bool
) -> ZeroSettings:
    """Fills in what the options leave open from the config. Where the two disagree, `config.review` says so."""
    flat = flatten(config or {})
    configured = flat.get(STAGE)
    if configured is not None:
        _require_one_of(f"deepspeed_config's {STAGE}", configured, (0, 1, 2, 3))
    asked = requested_offload(flat, configured if stage is None else stage)
    needs = {
        "sharded_checkpoints=True": int(sharded),
        f"offload={offload!r}": {None: 0, "optimizer": 1, "all": 3}[offload],
        "`offload_path`": 3 if offload_path and (offload or asked.what) else 0,
    }
    if stage is None:
        if configured is None:  # a config without a stage still asks for ZeRO
            configured = 3 if asked.what == "all" or asked.to_disk else int(config is not None)
        stage = max(configured, *needs.values())
    for option, lowest in needs.items():
        if stage < lowest:
            raise ConfigurationError(
                f"{option} needs zero_stage={lowest}{' or higher' if lowest < 3 else ''}, not {stage}. "
                "Raise `zero_stage`, or leave it unset."
            )
    return ZeroSettings(stage, offload or asked.what, offload_path or asked.path, config)
