"""Keeps a Hugging Face key-value cache out of a block's computation.

Decoders fill a cache in training too. Indexing it by `layer_idx` would make every block a graph of its own, and a
recompute would append to it twice. While a block's slot is empty, `update` only returns its arguments. So the block
gets a stand-in that does the same, and the real cache is written once the block has returned.

Import this module only if `transformers` is in use.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from lightning_memopt.blocks.policy import BlockCall, BlockPolicy, Inner
from lightning_memopt.device.random import RandomState


class CacheNeeded(Exception):
    """The block does more with the cache than fill its own slot, so it needs the real one."""


class CacheDeferral:
    """Calls one block with a stand-in for its cache, for as long as that is the same to the block."""

    def __init__(self, block: nn.Module) -> None:
        slots = {getattr(module, "layer_idx", None) for module in block.modules()} - {None}
        self._slot = slots.pop() if len(slots) == 1 else None

    def __call__(self, inner: Inner, call: BlockCall, policy: BlockPolicy) -> Any:
        cache = next((value for value in (*call.args, *call.kwargs.values()) if isinstance(value, Cache)), None)
        if cache is None or policy.is_plain:
            return inner(call, policy)
        if self._slot is None or not _can_defer(cache, self._slot):
            return inner(call, replace(policy, has_filled_cache=True))

        deferred, random_state = _Deferred(cache, self._slot), RandomState()
        args = tuple(deferred.stand_in if value is cache else value for value in call.args)
        kwargs = {name: deferred.stand_in if value is cache else value for name, value in call.kwargs.items()}
        try:
            output = inner(call._replace(args=args, kwargs=kwargs), policy)
            if any(value is deferred.stand_in for value in (output if isinstance(output, tuple) else ())):
                raise CacheNeeded
            deferred.commit()
        except CacheNeeded:
            self._slot = None
            random_state.restore()
            return self(inner, call, policy)
        return output


class _Recorder(DynamicCache):
    def __init__(self) -> None:
        self.writes: list[tuple[Tensor, Tensor, int]] = []

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.writes:
            raise CacheNeeded
        self.writes.append((keys, values, layer_idx))
        return keys, values

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise CacheNeeded


class _NothingCached:
    """`EncoderDecoderCache.is_updated` before the first write."""

    def get(self, layer_idx: int, default: Any = None) -> bool:
        return False

    def __setitem__(self, layer_idx: int, updated: bool) -> None:
        pass

    def __getitem__(self, layer_idx: int) -> bool:
        raise CacheNeeded


@dataclass
class _Deferred:
    """A stand-in for `cache` during one call of the block that owns `slot`."""

    cache: Cache
    slot: int
    stand_in: Cache = field(init=False)

    def __post_init__(self) -> None:
        self.stand_in = _stand_in_for(self.cache)

    def commit(self) -> None:
        pairs = list(zip(_parts(self.cache), _parts(self.stand_in), strict=True))
        if any(slot != self.slot for _, recorder in pairs for *_, slot in recorder.writes):
            raise CacheNeeded
        for real, recorder in pairs:
            if recorder.writes:
                real.update(*recorder.writes.pop())
                if real is getattr(self.cache, "cross_attention_cache", None):
                    self.cache.is_updated[self.slot] = True


def fresh(argument: Any) -> Any:
    is_stand_in = isinstance(argument, Cache) and type(_parts(argument)[0]) is _Recorder
    return _stand_in_for(argument) if is_stand_in else argument


def join(stand_in: Cache, of_slices: Sequence[Cache]) -> None:
    """Gives a stand-in what those of the batch's slices have recorded."""
    for whole, *parts in zip(_parts(stand_in), *map(_parts, of_slices), strict=True):
        if parts[0].writes:
            keys, values, slots = zip(*(part.writes.pop() for part in parts), strict=True)
            whole.update(torch.cat(keys), torch.cat(values), slots[0])


def _stand_in_for(cache: Cache) -> Cache:
    if not isinstance(cache, EncoderDecoderCache):
        return _Recorder()
    stand_in = copy.copy(cache)
    stand_in.self_attention_cache, stand_in.cross_attention_cache = _Recorder(), _Recorder()
    stand_in.is_updated = _NothingCached()
    return stand_in


def _can_defer(cache: Cache, slot: int) -> bool:
    """Whether `update` on this slot would return its arguments unchanged."""
    return all(type(part) is DynamicCache and _is_vacant(part, slot) for part in _parts(cache))


def _is_vacant(cache: DynamicCache, slot: int) -> bool:
    if slot >= len(cache.layers):
        return cache.layer_class_to_replicate is DynamicLayer
    layer = cache.layers[slot]
    return type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.get_seq_length() == 0


def _parts(cache: Cache) -> list[Any]:
    if type(cache) is EncoderDecoderCache:
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]
