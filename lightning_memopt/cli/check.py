"""`memopt check`: whether the package works on this machine, and what it gains here."""

import argparse
import json
import platform
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from lightning_memopt.checkpoint.atomic import atomic_write
from lightning_memopt.device import Accelerator, device_of
from lightning_memopt.device.footprint import size
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.selfcheck.catalog import checks_for
from lightning_memopt.selfcheck.processes import Result, Runner

_SECONDS = 450.0  # eight minutes, less start-up
_PACKAGES = ("lightning-memopt", "torch", "lightning", "transformers", "deepspeed", "onnxruntime", "onnxruntime-gpu")


def main(arguments: list[str]) -> int:
    options, deadline = _parser().parse_args(arguments), time.monotonic() + _SECONDS
    if options.device == "cuda" and not Accelerator.count():
        raise ConfigurationError("--device cuda was given, but PyTorch sees no GPU.")
    checks = checks_for(options.device)
    for glob in options.only:
        if not any(fnmatchcase(check.name, glob) for check in checks):
            raise ConfigurationError(f"--only {glob!r} matches no check. Names are like {checks[0].name!r}.")
    checks = [check for check in checks if any(fnmatchcase(check.name, glob) for glob in options.only or ["*"])]

    machine, width = _machine(options.device), max(len(check.name) for check in checks)
    results: list[Result] = []
    _write(options.json, machine, results)
    print(f"{machine['device']}; " + ", ".join(f"{name} {each}" for name, each in machine["versions"].items()))
    print("Speed and peak memory are relative to plain Lightning.\n", flush=True)
    for result in Runner(options.device, deadline).run(checks):
        results.append(result)
        _write(options.json, machine, results)
        status = result.status.upper() if result.status == "failed" else result.status
        print(f"{result.name:<{width}}  {status:<7}  {result.seconds:>3.0f} s  {result.summary}", flush=True)
    counts = Counter(result.status for result in results)
    print(f"\n{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped. See {options.json}.")
    return int(counts["failed"] > 0)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="memopt check",
        description="Compares results, speed and memory with plain Lightning. It takes under eight minutes, downloads "
        "nothing, and exits with 1 if a check fails.",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if Accelerator.count() else "cpu")
    parser.add_argument("--only", action="append", default=[], metavar="GLOB", help="run only these, such as 'speed/*'")
    parser.add_argument("--json", type=Path, default=Path("memopt-check.json"), help="where to write the results")
    return parser


def _machine(device: str) -> dict[str, Any]:
    here = device_of(device)
    count = f"{torch.get_num_threads()} cores of" if here.is_host else f"{Accelerator.count()} x"
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    described = f"{count} {here.name()}, {size(here.capacity())}"
    return {"device": described, "system": platform.platform(), "cuda": torch.version.cuda, "versions": versions}


def _write(path: Path, machine: dict[str, Any], results: list[Result]) -> None:
    try:
        with atomic_write(path, durable=False) as file:
            file.write(json.dumps({"machine": machine, "checks": list(map(asdict, results))}, indent=2).encode())
    except OSError as error:
        raise ConfigurationError(f"--json {path} cannot be written: {error.strerror}.") from error
