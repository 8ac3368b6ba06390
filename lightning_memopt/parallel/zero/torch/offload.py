"""One run under offload on the PyTorch backend, with FSDP2 between the device and the tier below."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat.torch import running_backward
from lightning_memopt.device.state_files import StateFiles, can_stream, is_on_file, loading
from lightning_memopt.optim.chunked_step import ChunkedStep
from lightning_memopt.optim.probe import moments_of
from lightning_memopt.parallel.sharded_parameter import own_data
from lightning_memopt.parallel.zero.interface import Job
from lightning_memopt.parallel.zero.settings import ZeroSettings
from lightning_memopt.parallel.zero.torch.backend import TorchBackend
from lightning_memopt.parallel.zero.torch.optimizer import ShardedOptimizer
from lightning_memopt.parallel.zero.torch.placement import READ_AHEAD, first_bytes


class OffloadBackend(TorchBackend):
    """Adds what offload needs to the backend: files and their room, reading ahead, and the update in parts."""

    def __init__(self, settings: ZeroSettings, job: Job) -> None:
        super().__init__(settings, job)
        self._order: list[nn.Parameter] = []
        self._places: dict[nn.Parameter, int] = {}
        self._requested: set[nn.Parameter] = set()

    def shard(
        self, blocks: Sequence[nn.Module], optimizers: Sequence[Optimizer], averages: Sequence[nn.Module]
    ) -> None:
        job, placement = self.job, self._placement
        placement.room = self.settings.resident
        placement.moments = max(map(moments_of, optimizers), default=0)
        if folder := self.settings.offload_path:
            with job.ranks.failing_together():
                placement.files = StateFiles.at(folder)
                placement.files.reserve(self._sizes_to_come())
        with loading():
            super().shard(blocks, optimizers, averages)
        if placement.files:
            self._hooks.enter_context(placement.files.reusing())
            self.gathering = self._running_block

    def _sizes_to_come(self) -> Iterator[int]:
        """Counts the resident weights too, as a budget may have to let them go."""
        job, moments = self.job, self._placement.moments
        for weight in job.model.parameters():
            rows = len(weight) if weight.ndim else 1
            own = weight.nbytes // max(rows, 1) * -(-rows // self.mesh.shard.size)
            if self.settings.offloads_weights(job.device) and (self._is_needed or not is_on_file(weight)):
                yield own
            if weight.requires_grad and job.training.is_fitting:
                yield from [own] * int(1 + moments) + [int(own * (moments % 1))]

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        super().follow(optimizers)
        if len(self._order) != len(self._known):
            self._order = list(self.job.model.parameters())
            self._places = {weight: place for place, weight in enumerate(self._order)}
            self._count_offloaded()

    def _count_offloaded(self) -> None:
        placement = self._placement
        self.offloaded_bytes = sum(map(placement.offloadable, filter(placement.is_offloaded, self._order)))

    def _keeping_full(self, *, in_memory: bool) -> Callable[[Tensor], Tensor]:
        if not (files := self._placement.files):
            return super()._keeping_full(in_memory=in_memory)
        return lambda tensor: files.copy_of(tensor) if can_stream(tensor) else tensor.to("cpu", copy=True)

    # The update

    def _update_context(
        self, optimizer: Optimizer, sharded: ShardedOptimizer
    ) -> Callable[[], AbstractContextManager[None]]:
        update = ChunkedStep(optimizer, torch.device("cpu"), self._placement)

        @contextmanager
        def updating() -> Iterator[None]:
            with self._updating(sharded), update.instead():
                yield

        return updating

    # Reading ahead

    @contextmanager
    def _running_block(self, block: nn.Module) -> Iterator[None]:
        if (first := next(block.parameters(), None)) is not None:
            self._read_ahead(first, sum(own_data(weight).nbytes for weight in block.parameters()))
        with super()._running_block(block):
            yield

    def _read_ahead(self, weight: nn.Parameter, beyond: int = 0) -> None:
        """Takes the order of the model's weights for that of their use, and its reverse in the backward pass."""
        if not (files := self._placement.files) or (place := self._places.get(weight)) is None:
            return
        files.window.limit()
        places = range(place, -1, -1) if running_backward() else range(place, len(self._order))
        coming = first_bytes(map(self._order.__getitem__, places), READ_AHEAD + beyond)
        files.read_ahead(self._stored(each for each in coming if each not in self._requested))
        self._requested = set(coming)

    def _stored(self, weights: Iterable[nn.Parameter]) -> Iterable[Tensor]:
        return [self._sharded[weight].local(weight) for weight in weights if weight in self._sharded]

    def _before_reducing(self, weights: Sequence[nn.Parameter] = ()) -> None:
        super()._before_reducing()
        for weight in weights[:1]:
            self._read_ahead(weight)
