"""`memopt COMMAND ...`"""

import argparse
import gc
import importlib
import os
import signal
import sys
import warnings
from types import ModuleType

from lightning_memopt._compat import importing
from lightning_memopt.errors import MemOptError

EXIT_ERROR = 2  # as argparse's; 1 is for checkpoints that differ, and for a check that fails

# Each has a module of its own, which parses its arguments.
_COMMANDS = {
    "train": "train a recipe; takes Hydra overrides such as trainer.devices=2",
    "plan": "predict a recipe's memory, and plan for a budget; takes the same overrides",
    "check": "find out whether the package works on this machine, and what it gains here",
}


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] in _COMMANDS:
        return _run(*arguments)
    checkpoints = _checkpoint_commands()
    parser = argparse.ArgumentParser(prog="memopt", description="Train with MemOptStrategy, and work with checkpoints.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    checkpoints.add_commands(commands)
    options = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings(record=True) as caught:
            status = options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `memopt inspect ... | head`. Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except MemOptError as error:
        print(f"memopt: {checkpoints.printable(str(error))}", file=sys.stderr)
        return EXIT_ERROR
    for warning in caught:
        print(f"memopt: warning: {checkpoints.printable(str(warning.message))}", file=sys.stderr)
    return status


def _run(command: str, *arguments: str) -> int:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # or each download would describe this machine
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # or on a GPU even a local model would fetch code
    try:
        with importing(f"`memopt {command}`"):
            module = importlib.import_module(f"lightning_memopt.cli.{command}")
        return module.main(list(arguments)) or 0
    except MemOptError as error:
        print(f"memopt: {error}", file=sys.stderr)
        return EXIT_ERROR
    except (KeyboardInterrupt, SystemExit) as stop:
        if isinstance(stop, SystemExit) and not isinstance(stop.__context__, KeyboardInterrupt):  # as Lightning ends
            raise
        print("\nmemopt: Ctrl-C has ended the command before it was done.", file=sys.stderr)
        return 128 + signal.SIGINT


def _checkpoint_commands() -> ModuleType:
    """Searching PyTorch's modules for garbage, on the way in and again at exit, takes a tenth of a merge's time."""
    name = "lightning_memopt.cli.checkpoints"
    if "torch" not in sys.modules:
        gc.disable()
        importlib.import_module(name)
        gc.freeze()
        gc.enable()
    return importlib.import_module(name)
