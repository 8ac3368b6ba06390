"""`memopt COMMAND ...`"""

import argparse
import sys

from lightning_memopt.errors import MemOptError


def main() -> None:
    parser = argparse.ArgumentParser(prog="memopt", description="Train with MemOptStrategy.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("train", help="train a recipe; takes Hydra overrides such as trainer.devices=2", add_help=False)
    _, overrides = parser.parse_known_args()
    try:
        from lightning_memopt.cli import train

        train.main(overrides)
    except MemOptError as error:
        sys.exit("\n".join([f"memopt: {error}", *getattr(error, "__notes__", [])]))
