"""Reads a pickle as data. Nothing that it names is imported or called.

Python's own unpickler can be told which classes to allow, but it still lets a file set attributes on them, allocate
gigabytes with one opcode, or overflow the C stack with a nested key. So this module interprets the opcodes itself.
"""

import pickletools
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from lightning_memopt.errors import CheckpointError

Builder = Callable[..., Any]

MAX_DEPTH = 100
_MAX_KEY_PARTS = 64
_MAX_REPETITION = 1 << 20  # nodes that shared references may add when the tree is written out

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}


@dataclass(frozen=True)
class Global:
    """A class or function that the file names."""

    name: str
    module: str  # with which `name` begins


@dataclass(eq=False, repr=False)
class StandIn:
    """What the file says about an object of a class that we do not know."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)
    maker: Any = None  # the class or function that `opcode` applies to the arguments
    opcode: str = "REDUCE"
    kwargs: Any = None

    def __repr__(self) -> str:
        return f"<{self.name}>"

    @property
    def attributes(self) -> dict[str, Any]:
        parts = self.state if isinstance(self.state, tuple) else (self.state,)  # `__dict__`, then `__slots__`
        return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


class DefaultDict(dict[Any, Any]):
    """A `defaultdict` whose factory is only named."""

    def __init__(self, factory: Any = None) -> None:
        self.factory = factory


def _mapping(pairs: Any = ()) -> dict[Any, Any]:
    return {_key(key): value for key, value in (pairs.items() if isinstance(pairs, dict) else pairs)}


def _set(members: Any = ()) -> set[Any]:
    return set(map(_key, members))


_BUILDERS: dict[str, Builder] = {
    "collections.OrderedDict": lambda pairs=(): OrderedDict(_mapping(pairs)),
    "collections.Counter": lambda counts=(): Counter(_mapping(counts)),
    "collections.defaultdict": DefaultDict,
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),  # how protocol 2 spells bytes
    "__builtin__.bytes": lambda: b"",
    **dict.fromkeys(("builtins.set", "__builtin__.set"), _set),
    **dict.fromkeys(("builtins.frozenset", "__builtin__.frozenset"), lambda members=(): frozenset(_set(members))),
}


def load(
    file: IO[bytes],
    builders: Mapping[str, Builder] | None = None,
    constants: Mapping[str, Any] | None = None,
    persistent: Callable[[Any], Any] | None = None,
) -> Any:
    """`builders` and `constants` say what our own code makes of known names.

    Any other object is a `StandIn`, as is one for which its builder returns None.
    """
    machine = _Machine({**_BUILDERS, **(builders or {})}, constants or {}, persistent)
    count = 0
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file), 1):  # noqa: B007
        machine.step(opcode.name, argument)
    result = machine.stack.pop()
    if _expanded_size(result, {}, 0)[0] > count + _MAX_REPETITION:
        raise CheckpointError("it refers to its own parts so often that it would not fit in memory")
    return result


class _Machine:
    def __init__(
        self, builders: Mapping[str, Builder], constants: Mapping[str, Any], persistent: Callable[[Any], Any] | None
    ) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._builders, self._constants, self._persistent = builders, constants, persistent

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        if name in _LITERALS:
            stack.append(argument)
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in _EMPTY:
            stack.append(_EMPTY[name]())
        else:
            self._operate(name, argument)

    def _operate(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(name[-1]))))
            case "TUPLE":
                stack.append(tuple(self._pop_to_mark()))
            case "FROZENSET":
                stack.append(frozenset(_set(self._pop_to_mark())))
            case "APPEND" | "APPENDS":
                values = self._pop(1) if name == "APPEND" else self._pop_to_mark()
                list.extend(stack[-1].elements if isinstance(stack[-1], StandIn) else stack[-1], values)
            case "SETITEM" | "SETITEMS":
                values = self._pop(2) if name == "SETITEM" else self._pop_to_mark()
                target = stack[-1].items if isinstance(stack[-1], StandIn) else stack[-1]
                pairs = _mapping(zip(values[::2], values[1::2], strict=True))
                (OrderedDict if isinstance(target, OrderedDict) else dict).update(target, pairs)
            case "ADDITEMS":
                values = self._pop_to_mark()
                set.update(stack[-1], _set(values))
            case "GLOBAL" | "STACK_GLOBAL":
                module, inner = argument.split(" ") if argument else self._pop(2)
                dotted = ".".join((module, inner))
                stack.append(self._constants.get(dotted, Global(dotted, module)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                kwargs = stack.pop() if name == "NEWOBJ_EX" else None
                maker, args = self._pop(2)
                built = builder(*args) if (builder := self._builders.get(maker.name)) else None
                stack.append(
                    StandIn(maker.name, args, maker=maker, opcode=name, kwargs=kwargs) if built is None else built
                )
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], StandIn):
                    stack[-1].state = state
                elif type(stack[-1]) is OrderedDict and isinstance(state, dict) and "_metadata" in state:
                    vars(stack[-1])["_metadata"] = state["_metadata"]  # the versions of a state dict's modules
            case "BINPERSID" if self._persistent:
                stack.append(self._persistent(stack.pop()))
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._pop_to_mark()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise CheckpointError(f"it uses the pickle opcode {name}, which no checkpoint needs")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        return self._pop(len(self.stack) - self._marks.pop())


def _key(value: Any) -> Any:
    """Hashing a tuple recurses in C, without a limit."""
    pending = [value]
    for _ in range(_MAX_KEY_PARTS):
        if isinstance(part := pending.pop(), tuple):
            pending += part[:_MAX_KEY_PARTS]
        if not pending:
            return value
    raise CheckpointError("it has a key that is nested too deeply")


def _expanded_size(value: Any, known: dict[int, tuple[int, int]], depth: int) -> tuple[int, int]:
    """The nodes and the height of the containers as a tree. Stand-ins are leaves: objects may well form cycles."""
    if not isinstance(value, dict | list | tuple):
        return 1, 0
    if id(value) not in known and depth <= MAX_DEPTH:
        children = [
            _expanded_size(child, known, depth + 1) for child in (value.values() if isinstance(value, dict) else value)
        ]
        known[id(value)] = 1 + sum(size for size, _ in children), 1 + max((height for _, height in children), default=0)
    if depth > MAX_DEPTH or depth + known[id(value)][1] > MAX_DEPTH:
        raise CheckpointError(f"it is nested more than {MAX_DEPTH} levels deep")
    return known[id(value)]
