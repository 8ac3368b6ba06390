"""Gives dropout one random stream for replicated activations, and each rank its own for tensor-parallel shards.

Both run on the default generator, whose seed tells which of them it is on. So whatever saves and restores the generator
also saves and restores that, and a switch can be repeated without effect.
"""

import hashlib

import torch
from torch import Tensor

from lightning_memopt.device import device_of


class RandomStreams:
    """Switches between the two streams. The shared one is an unsharded model's until a rank's own is drawn from."""

    def __init__(self, device: torch.device, rank: int) -> None:
        self._generator = device_of(device).generator
        self._device, self._rank = device, rank
        self._forks: dict[int, tuple[Tensor, Tensor]] = {}  # by own seed: the shared state, and the first own one

    def use_own(self) -> None:
        generator = self._generator
        if generator.initial_seed() in self._forks:
            return
        shared = generator.get_state()
        digest = hashlib.blake2b(shared.numpy().data, digest_size=7).digest()
        seed = int.from_bytes(digest) + self._rank
        self._forks[seed] = (shared, generator.manual_seed(seed).get_state())

    def use_shared(self) -> None:
        generator = self._generator
        if fork := self._forks.get(generator.initial_seed()):
            shared, unused = fork
            has_drawn = not torch.equal(generator.get_state(), unused)
            generator.set_state(shared)
            if has_drawn:  # or the next own stream would repeat this one
                torch.rand((), dtype=torch.float32, device=self._device, generator=generator)

    def forget(self) -> None:
        """Drops the saved states of the streams. Call it when no earlier forward can be replayed any more."""
        self.use_shared()
        self._forks.clear()
