"""What a checkpoint holds besides tensors survives a merge. The oracle is Python's own unpickler."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from lightning_memopt.checkpoint import aggregate, aggregation, detection
from lightning_memopt.checkpoint.hints import Hints
from tests.checkpoint.test_files import Payload

ARRAYS = {
    "floats": np.arange(6.0).reshape(2, 3),
    "fortran": np.asfortranarray(np.arange(6, dtype=np.uint32).reshape(2, 3)),
    "strided": np.arange(10, dtype=np.float16)[::3],
    "big-endian": np.arange(3, dtype=">i2"),
    "empty": np.zeros((0, 2), bool),
    "no dimensions": np.array(1 + 2j),
    "text": np.array(["a", "éé"]),
    "dates": np.array(["2020-01-02"], "datetime64[D]"),
    "records": np.array([(1, [2.0, 3.0])], [("id", "i4"), ("place", "f8", 2)]),
    "objects": np.asfortranarray(np.array([["a", None], [1, 2.5]], object)),
}


@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_survives_aggregate(protocol):
    numbers = [np.uint8(3), np.float16(0.5), np.str_(""), np.complex64(1j), np.datetime64("2020-01-02")]
    saved = {"state_dict": {"w": torch.ones(1), "_extra_state": ARRAYS["floats"]}, "arrays": ARRAYS, "numbers": numbers}
    torch.save(saved, "saved.ckpt", pickle_protocol=protocol)
    aggregate("saved.ckpt", "merged.ckpt")
    merged = torch.load("merged.ckpt", weights_only=False)
    for name, array in ARRAYS.items():
        actual = merged["arrays"][name]
        np.testing.assert_array_equal(actual, array)
        assert (actual.shape, actual.dtype.newbyteorder("=")) == (array.shape, array.dtype.newbyteorder("="))
    np.testing.assert_array_equal(merged["state_dict"]["_extra_state"], ARRAYS["floats"], strict=True)
    assert merged["numbers"] == numbers


class Kind(enum.Enum):
    SMALL = 1


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Stats:
    value: object

    @dataclasses.dataclass(slots=True, frozen=True)
    class Inner:
        value: int


def merge_keeping_objects():
    state = detection.read(Path("saved.ckpt"), Hints(), keeps_objects=True)
    aggregation.write(state, Path("merged.ckpt"))


@pytest.mark.parametrize("protocol", [2, 5])
def test_the_mergers_mode_keeps_every_object_with_its_class(protocol):
    values = [Kind.SMALL, Pair(1, b""), Stats(Stats.Inner(2)), Stats.Inner, Path("/a"), argparse.Namespace(a={1})]
    values += [collections.OrderedDict(b=1, a=2), collections.Counter("aab"), collections.deque([1], 3)]
    values += [frozenset([Stats.Inner(1)]), datetime.timedelta(1), torch.Size([2]), torch.half, torch.device("cpu")]
    values += [np.float32(2), 1j, range(3), bytearray(b"a"), OmegaConf.create({"a": [1, "${b}"], "b": 2})]
    cycle = Stats([])
    cycle.value.append((cycle,))
    others = [cycle, collections.defaultdict(list, a=[1]), torch.nn.Linear(2, 2), functools.partial(max, 3), ARRAYS]
    optimizer = {"state": {}, "param_groups": [{"params": [0], "kind": Kind.SMALL}]}
    saved = {"state_dict": {"w": torch.ones(1), "_extra_state": Stats(3)}, "optimizer_states": [optimizer]}
    torch.save(saved | {"values": values, "others": others}, "saved.ckpt", pickle_protocol=protocol)
    merge_keeping_objects()

    merged = torch.load("merged.ckpt", weights_only=False)
    assert merged["values"] == values and list(map(type, merged["values"])) == list(map(type, values))
    assert merged["state_dict"]["_extra_state"] == Stats(3) and merged["optimizer_states"] == [optimizer]
    cycle, lists, layer, at_least, arrays = merged["others"]
    assert cycle.value[0][0] is cycle and (lists["a"], lists["b"]) == ([1], []) and at_least(1) == 3
    assert isinstance(layer.weight, torch.nn.Parameter) and torch.equal(layer.weight, others[2].weight)
    np.testing.assert_equal(arrays, ARRAYS)


def test_keeping_objects_executes_nothing():
    torch.save({"state_dict": {"w": torch.ones(1)}, "payload": Payload()}, "saved.ckpt")
    merge_keeping_objects()
    assert not Path("executed").exists()
    assert torch.serialization.get_unsafe_globals_in_checkpoint("merged.ckpt") == ["posix.mkdir"]
