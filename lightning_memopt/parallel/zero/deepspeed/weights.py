"""Makes the weights that DeepSpeed partitions at stage 3 act as the full ones, and ordinary again afterwards."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_memopt._compat import deepspeed
from lightning_memopt._compat.scoped import attributes
from lightning_memopt._compat.torch import version_of
from lightning_memopt.device import device_of, heap
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel.layout import FlatCut, Layout, start_broadcast
from lightning_memopt.parallel.shard import ADVICE
from lightning_memopt.parallel.sharded_parameter import WeightShard
from lightning_memopt.parallel.zero.interface import Job


class _Prefetch:
    """A gather that has begun. Its weights have no values yet, so they stay wrapped until the first use ends it."""

    def __init__(self, shards: list["_Partitioned"], wait: Callable[..., None]) -> None:
        self._shards = shards
        self._wait: Callable[..., None] | None = wait
        for shard in shards:
            shard.prefetch = self
            shard.wrap()

    def wait(self, **options: Any) -> None:
        wait, self._wait = self._wait, None
        if wait:
            for shard in self._shards:
                shard.prefetch = None
                shard.unwrap()
            wait(**options)


class _Partitioned(WeightShard):
    owner: "PartitionedWeights"
    prefetch: _Prefetch | None = None

    def end_prefetch(self) -> None:
        if self.prefetch:
            with torch.inference_mode(False), torch.no_grad():
                self.prefetch.wait()

    @property
    def full(self) -> Tensor | None:
        self.end_prefetch()
        return super().full

    @property
    def computes_locally(self) -> bool:  # type: ignore[override]
        return not (self.owner.is_building or deepspeed.is_on_disk(self.weight))  # a copy may become a Parameter

    @property
    def local(self) -> Tensor:
        return deepspeed.partition_of(self.weight)[: self.layout.cuts[0].local_shape.numel()]

    def read(self, *, to_write: bool = False) -> Tensor:
        if self.full is not None:
            return self.full
        self.ranks.barrier(f"Reading {self.name}, which is sharded,", ADVICE)
        if self.owner.is_building and not to_write:  # as by `weight_norm`, which goes on to wrap the Parameter itself
            deepspeed.gather([self.weight])
        return self.owner.full_value(self.weight)

    def write(self, full: Tensor) -> None:
        if self.full is None and deepspeed.is_on_disk(self.weight):
            with self.owner.gathered([self.weight], changed=True):
                self.weight.data.copy_(full)
        else:
            super().write(full)

    def cut(self, full: Tensor) -> Tensor:
        if self.owner.is_building:  # ranks may be seeded differently
            full = full.to(self.weight.device, copy=True)
            start_broadcast(full, 0, self.ranks.data)()
        return super().cut(full)

    def note_change(self) -> None:
        self.owner.have_changed = True

    def own_gradient(self, gradient: Tensor) -> Tensor:
        raise ConfigurationError(
            f"{self.name} got a gradient while DeepSpeed had it partitioned. Under zero_stage=3 a weight is full in "
            "its module's forward, or when read as an attribute, but not through `parameters()`. Use the optimizer's "
            '`weight_decay` for a penalty, or set zero_backend="torch".'
        )


class PartitionedWeights:
    """Wraps each weight whenever DeepSpeed releases it, and keeps what was written to it while it was full."""

    def __init__(self, job: Job, *, is_on_disk: bool) -> None:
        self.is_building = False
        self.is_in_step = False  # so all ranks call the same modules
        self.have_changed = False  # other than by an update
        self.shards: dict[nn.Parameter, _Partitioned] = {}
        self._job = job
        self._is_collective = False
        self._passes_host = is_on_disk or device_of(job.device).is_host
        self._versions: dict[nn.Parameter, int] = {}

    def watch(self, weights: Iterable[tuple[str, nn.Parameter]]) -> None:
        job, group = self._job, self._job.ranks.data
        for name, weight in weights:
            if weight not in self.shards and deepspeed.is_partitioned(weight):
                shape, size = deepspeed.full_shape(weight), -(-deepspeed.full_shape(weight).numel() // group.size)
                spans = tuple(
                    (min(rank * size, shape.numel()), min((rank + 1) * size, shape.numel()))
                    for rank in range(group.size)
                )
                layout = Layout.of(FlatCut(shape, spans, group, job.device))
                self.shards[weight] = shard = _Partitioned(weight, torch.empty(0), layout, name, job.ranks, job.copies)
                shard.owner = self
                deepspeed.intercept(
                    weight, self._before_gather, self._in_flight, self._was_written, self._after_release
                )
                self._after_release(weight)
            if weight in self.shards:
                self.shards[weight].name = name

    def collectively(self) -> AbstractContextManager[None]:
        """Says that all ranks are known to run the code within."""
        return attributes(self, _is_collective=True)

    def _before_gather(self, weights: Sequence[nn.Parameter], by_module: bool) -> None:
        absent = [self.shards[weight] for weight in weights if weight in self.shards and deepspeed.is_absent(weight)]
        if absent and not (self._is_collective or (by_module and self.is_in_step)):
            self._job.ranks.barrier(f"Gathering {absent[0].name}, which is sharded,", ADVICE)
        if absent and self._passes_host:
            heap.trim()  # of the weights before these, or they add up to the whole model
        for shard in absent:
            shard.unwrap()
            self._versions[shard.weight] = version_of(shard.weight)

    def _in_flight(self, weights: Sequence[nn.Parameter], wait: Callable[..., None]) -> _Prefetch:
        return _Prefetch([self.shards[weight] for weight in weights if weight in self.shards], wait)

    def _was_written(self, weight: nn.Parameter) -> bool:
        """Nothing tells of a write through `.data`, so a partition in memory is always copied back."""
        self._job.require_values(weight)
        has_new_version = version_of(weight) != self._versions.get(weight)
        self.have_changed |= has_new_version
        return has_new_version or not deepspeed.is_on_disk(weight)

    def _after_release(self, weight: nn.Parameter) -> None:
        if weight in self.shards and deepspeed.is_absent(weight):
            self.shards[weight].wrap()

    @contextmanager
    def gathered(self, weights: Sequence[nn.Parameter], *, changed: bool = False) -> Iterator[None]:
        """Every rank must enter it."""
        for shard in filter(None, map(self.shards.get, weights)):
            shard.end_prefetch()
        absent = list(filter(deepspeed.is_absent, weights))
        with self.collectively():
            for weight in absent:
                deepspeed.gather([weight])
        try:
            yield
        finally:
            deepspeed.release(absent, changed=changed)
            self.have_changed |= changed

    def full_value(self, weight: nn.Parameter) -> Tensor:
        with self.gathered([weight]):
            return weight.data

    def own_elements(self, weight: nn.Parameter, start: int, stop: int) -> Tensor:
        shard = self.shards.get(weight)
        is_at_hand = shard and shard.full is None and shard.computes_locally
        return shard.local if shard and is_at_hand else self.full_value(weight).reshape(-1)[start:stop]

    # The source of the weights that autograd saves

    def viewed_by(self, tensor: Tensor) -> nn.Parameter | None:
        return deepspeed.viewed_weight(tensor)

    def running(self) -> Iterable[nn.Parameter]:
        return deepspeed.running_weights()

    def fetch(self, weight: nn.Parameter) -> Tensor:
        return self.full_value(weight)

    # Before and after the run

    @contextmanager
    def building(self, config: dict[str, Any]) -> Iterator[None]:
        """Partitions each module that is made within this context as soon as it is initialized."""

        def watch(module: nn.Module) -> None:
            self.watch(
                (f"a new {type(module).__name__}'s {name}", weight)
                for name, weight in module.named_parameters(recurse=False)
            )

        with ExitStack() as stack:
            if "transformers" in sys.modules:
                stack.enter_context(_hugging_face_knows(config))
            stack.enter_context(deepspeed.partitioning_new_modules(config, watch))
            stack.enter_context(self.collectively())
            stack.enter_context(attributes(self, is_building=True))
            yield
        for weight in filter(lambda weight: not deepspeed.is_absent(weight), self.shards):
            start_broadcast(weight.data, 0, self._job.ranks.data)()
            deepspeed.release([weight], changed=True)
        self.watch(self._job.model.named_parameters())

    @contextmanager
    def copyable(self) -> Iterator[None]:
        """Within this context a deep copy or a pickle of the model, or of any part of it, is an ordinary one."""

        def module_state(module: nn.Module) -> dict[str, Any]:
            state = deepspeed.plain_module_state(type(module).__getstate__(module))
            del state["__getstate__"]
            return state

        def plain(weight: nn.Parameter) -> nn.Parameter:
            values = self.shards[weight].read() if weight in self.shards else weight.data
            ordinary = nn.Parameter(values.clone(), weight.requires_grad)
            vars(ordinary).update(deepspeed.plain_parameter_state(weight))
            del ordinary.__deepcopy__, ordinary.__reduce_ex__
            return ordinary

        with ExitStack() as stack:
            for module in self._job.model.modules():
                stack.enter_context(attributes(module, __getstate__=partial(module_state, module)))
            for weight in self._job.model.parameters():
                stack.enter_context(
                    attributes(
                        weight,
                        __deepcopy__=lambda memo, source=weight: plain(source),
                        __reduce_ex__=lambda protocol, source=weight: plain(source).__reduce_ex__(protocol),
                    )
                )
            yield

    def make_ordinary(self, keep: Callable[[Tensor], Tensor]) -> None:
        """Gives every weight its full value in host storage of its own, and removes DeepSpeed's marks."""
        for weight in self._job.model.parameters():
            if deepspeed.is_partitioned(weight) or weight.untyped_storage().nbytes() != weight.nbytes:
                values = keep(self.full_value(weight))
                if shard := self.shards.pop(weight, None):
                    shard.unwrap()
                weight.data = values
            deepspeed.strip_parameter(weight)
        for module in self._job.model.modules():
            deepspeed.strip_module(module)


@dataclass
class _HuggingFaceConfig:
    """Has what `transformers` asks of its `HfDeepSpeedConfig`, which would need `accelerate`."""

    config: dict[str, Any]

    def is_zero3(self) -> bool:
        return True


@contextmanager
def _hugging_face_knows(config: dict[str, Any]) -> Iterator[None]:
    """`from_pretrained` and the default initialization gather weights only while they know of ZeRO-3."""
    from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config

    known = _HuggingFaceConfig(config)  # held here, since `transformers` keeps a weak reference
    set_hf_deepspeed_config(known)
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
