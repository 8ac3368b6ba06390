"""`memopt inspect`, `memopt aggregate`, `memopt reshard` and `memopt diff`."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

import torch

from lightning_memopt.checkpoint import aggregate, detection, open_checkpoint, reshard, verification
from lightning_memopt.checkpoint.comparison import differences
from lightning_memopt.checkpoint.description import describing
from lightning_memopt.checkpoint.files import interpreting
from lightning_memopt.checkpoint.formats import lightning
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.paths import as_path
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.errors import CheckpointError, StorageError, UnknownCheckpointError

_ANY_PATH = "a checkpoint's outer folder, its inner folder or any one of its files"
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPES |= {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("inspect", help="describe a checkpoint; exit 1 if it is not whole")
    parser.add_argument("path", help=_ANY_PATH)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--verify", action="store_true", help="read everything, and compare it with its checksums")
    _add_hints(parser)
    _add_model_key(parser)
    parser.set_defaults(run=_inspect)

    parser = commands.add_parser("aggregate", help="merge a checkpoint into one file")
    parser.add_argument("source", help=_ANY_PATH)
    parser.add_argument("destination", help="a .ckpt for everything, a .safetensors for the weights, or --to's folder")
    parser.add_argument(
        "--to",
        choices=["huggingface", "deepspeed"],
        help="write a Megatron model for `from_pretrained`, or any checkpoint as a DeepSpeed Universal one",
    )
    parser.add_argument("--dtype", choices=_DTYPES, help="cast the floating-point weights")
    _add_writing_options(parser)
    _add_model_key(parser)
    parser.set_defaults(run=_aggregate)

    parser = commands.add_parser("reshard", help="write a Megatron checkpoint for another topology")
    parser.add_argument("source", help=_ANY_PATH)
    parser.add_argument("destination", help="the folder for Megatron's --load")
    parser.add_argument("--tp", type=int, default=1, help="tensor-parallel size (default: 1)")
    parser.add_argument("--pp", type=int, default=1, help="pipeline stages (default: 1)")
    _add_writing_options(parser)
    parser.set_defaults(run=_reshard)

    parser = commands.add_parser("diff", help="compare two checkpoints of any formats; exit 1 if they differ")
    parser.add_argument("a", metavar="A", help=_ANY_PATH)
    parser.add_argument("b", metavar="B")
    parser.add_argument("--atol", type=float, default=0.0, help="allow this difference, and other dtypes")
    parser.add_argument(
        "--weights-only", "--no-optimizer", action="store_true", help="leave out the optimizer and the step"
    )
    _add_model_key(parser)
    parser.set_defaults(run=_diff)


def _add_writing_options(parser: ArgumentParser) -> None:
    parser.add_argument("--no-optimizer", action="store_true", help="leave out the optimizer's state")
    parser.add_argument("--force", action="store_true", help="replace the destination")
    _add_hints(parser)


def _add_hints(parser: ArgumentParser) -> None:
    repeatable: dict[str, Any] = {"type": _assignment, "action": "append", "default": []}
    rule = "how tensor parallelism split these tensors: DIM, DIM:PART,PART,..., replicated or first"
    parser.add_argument("--split", metavar="GLOB=RULE", help=rule, **repeatable)
    parser.add_argument("--arg", metavar="NAME=VALUE", help="set one of Megatron's saved arguments", **repeatable)


def _add_model_key(parser: ArgumentParser) -> None:
    parser.add_argument("--model-key", metavar="KEY", help="the entry that is the model, where several could be")


def _assignment(text: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not name or not separator:
        raise ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    try:
        return name, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return name, value


def _writing_options(options: Namespace) -> dict[str, Any]:
    hints = {"splits": dict(options.split), "megatron_args": dict(options.arg)}
    return {"optimizer": not options.no_optimizer, "force": options.force, "progress": True, **hints}


def printable(text: str) -> str:
    """Names come from the file, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)


def _inspect(options: Namespace) -> int:
    try:
        with describing(path := as_path(options.path)):
            state = detection.read(path, Hints.of(dict(options.split), dict(options.arg), options.model_key))
            summary = _summary(state) | {"verified": _verified(path, state) if options.verify else None}
    except StorageError:  # which leaves open whether it is whole
        raise
    except CheckpointError as error:
        summary = {"whole": None if isinstance(error, UnknownCheckpointError) else False, "problem": str(error)}
    print(json.dumps(summary, indent=1, default=str) if options.json else printable(_as_text(summary)))
    return 0 if summary["whole"] else 1


def _verified(path: Path, state: LogicalState) -> dict[str, int]:
    verification.verify(path, state)
    return {
        "bytes": sum(checksum.nbytes for checksum in state._checksums),
        "tensors_without_checksum": sum(
            bool(tensor.numel) and not any(tensor.checksums()) for tensor in state.tensors()
        ),
    }


def _aggregate(options: Namespace) -> int:
    dtype = _DTYPES.get(options.dtype)
    aggregate(
        options.source,
        options.destination,
        to=options.to,
        dtype=dtype,
        model_key=options.model_key,
        **_writing_options(options),
    )
    return 0


def _reshard(options: Namespace) -> int:
    reshard(options.source, options.destination, tp=options.tp, pp=options.pp, **_writing_options(options))
    return 0


def _diff(options: Namespace) -> int:
    def opened(path: str) -> LogicalState:
        try:
            return open_checkpoint(path, optimizer=not options.weights_only)
        except UnknownCheckpointError:  # the other one may need no key
            if options.model_key is None:
                raise
            return open_checkpoint(path, optimizer=not options.weights_only, model_key=options.model_key)

    first, second = opened(options.a), opened(options.b)
    both = Path(f"{options.a} or {options.b}")
    with interpreting(both), first._checksums.deferred(), second._checksums.deferred():  # so no byte is read twice
        lines = list(differences(first, second, atol=options.atol, weights_only=options.weights_only))
    for line in lines:
        print(printable(line))
    print(f"Differences: {len(lines)}" if lines else "No difference")
    return int(bool(lines))


def _summary(state: LogicalState) -> dict[str, Any]:
    ties = state.ties
    tensors = {
        name: {
            "shape": list(tensor.shape),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "tied_to": ties.get(name),
        }
        for name, tensor in state.weights.items()
    }
    optimizers = [
        {
            "groups": list(map(len, optimizer.names)),
            "state": sorted({str(key) for entries in optimizer.state.values() for key in entries}),
        }
        for optimizer in state.optimizers
    ]
    return {
        "format": state.format,
        "topology": state.topology,
        "step": state.step,
        "whole": not state.absent,
        "problem": f"Its files do not hold {', '.join(state.absent)}." if state.absent else None,
        "frozen_left_out": len(lightning.own_section(state.trainer).get("frozen", {})),
        "elements": sum(tensor.numel for name, tensor in state.weights.items() if name not in ties),
        "bytes": sum(tensor.nbytes for tensor in state.tensors()),
        "optimizers": optimizers,
        "unread_optimizer": state.unread_optimizer,
        "caveats": state.all_caveats + [f"{name} is a tensor that is not unpickled." for name in state.unread_weights],
        "tensors": tensors,
    }


def _checksums_as_text(verified: dict[str, int] | None) -> str:
    if verified is None:
        return "not compared; --verify reads the tensors"
    lacking = f"; {count} tensors have none" if (count := verified["tensors_without_checksum"]) else ""
    return f"right for {verified['bytes']:,} bytes{lacking}"


def _as_text(summary: dict[str, Any]) -> str:
    whole = "yes" if summary["whole"] else f"{'unknown' if summary['whole'] is None else 'no'}. {summary['problem']}"
    if "format" not in summary:
        return f"whole      {whole}"
    optimizers = [f"groups of {entry['groups']} with {', '.join(entry['state'])}" for entry in summary["optimizers"]]
    if reason := summary["unread_optimizer"]:
        optimizers.append(f"cannot be read: {reason}")
    left_out = f", and {count} frozen ones left out" if (count := summary["frozen_left_out"]) else ""
    facts = {
        "format": summary["format"],
        "topology": ", ".join(f"{key}={value}" for key, value in summary["topology"].items()) or "not recorded",
        "step": "not recorded" if summary["step"] is None else summary["step"],
        "whole": whole,
        "checksums": _checksums_as_text(summary["verified"]),
        "weights": f"{len(summary['tensors'])} tensors of {summary['elements']:,} elements{left_out}",
        "optimizer": "; ".join(optimizers) or "none",
        "size": f"{summary['bytes'] / 2**20:,.1f} MiB",
    }
    width = max(map(len, summary["tensors"]), default=0)
    rows = [
        f"{name:{width}}  {entry['dtype']:8}  {entry['shape']}"
        + (f"  tied to {entry['tied_to']}" if entry["tied_to"] else "")
        for name, entry in summary["tensors"].items()
    ]
    lines = [*facts.items(), *(("note", caveat) for caveat in summary["caveats"])]
    return "\n".join([*(f"{name:10} {value}" for name, value in lines), "", *rows])
