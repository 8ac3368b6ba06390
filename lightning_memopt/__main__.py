"""`python -m lightning_memopt` is the command `memopt`, for a checkout that is not installed."""

import sys

from lightning_memopt.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
