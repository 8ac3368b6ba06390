"""The share of a merge's time that goes into checksums: verifying the source's, and computing the result's.

python -m benchmarks.checksums
"""

import argparse
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from timeit import timeit
from typing import Any
from unittest import mock

from benchmarks.checkpoints import LAYER, RANKS, save_on_all_ranks
from benchmarks.harness import print_table
from lightning_memopt.checkpoint import aggregate, checksums, open_checkpoint, streaming

# None of these calls another. The first two include what is read only for a checksum's sake, and the third is
# the wait for the thread that verifies what the merge does not copy.
_CHECKSUM_WORK = [
    (checksums.Checksum, "feed"),
    (checksums.Checksum, "verify"),
    (checksums, "_wait_for"),
    (streaming, "crc32"),
]


def merge(source: Path, destination: Path) -> tuple[float, float]:
    """Returns the seconds of a merge, and of its checksums."""
    spent: list[float] = []

    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            start = time.perf_counter()
            result = function(*args)
            if threading.current_thread() is threading.main_thread():
                spent.append(time.perf_counter() - start)
            return result

        return run

    with ExitStack() as stack:
        for owner, name in _CHECKSUM_WORK:
            stack.enter_context(mock.patch.object(owner, name, clocked(getattr(owner, name))))
        seconds = timeit(lambda: aggregate(source, destination), number=1)
    destination.unlink()
    return seconds, sum(spent)


def measure(source: Path, folder: Path, rounds: int) -> list[str]:
    cells, merges = [], []
    for name in ("out.ckpt", "out.safetensors"):
        results = [merge(source, folder / name) for _ in range(rounds)]
        merges.append(statistics.median(seconds for seconds, _ in results))
        cells.append(f"{statistics.median(own / seconds for seconds, own in results):.1%} of {merges[-1]:.2f} s")
    everything = open_checkpoint(source)._checksums
    share = timeit(lambda: checksums.verify(checksums.share_of(everything, 0, RANKS)), number=1)
    return [*cells, f"{share:.2f} s, or {share / merges[0]:.1%} of a merge"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", type=Path, help="checkpoints to merge in place of newly saved ones")
    parser.add_argument("--layers", type=int, default=12, help="of 4.2M parameters each")
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = [["Source", "To `.ckpt`", "To `.safetensors`", f"One of {RANKS} ranks, before it resumes"]]
    for source in args.sources or args.stages:
        with tempfile.TemporaryDirectory(dir=".") as name:
            folder, title = Path(name).absolute(), str(source)
            if not args.sources:
                save_on_all_ranks(source, args.layers, folder)
                title = f"Stage {source}, {args.layers * LAYER[0] * LAYER[1] / 1e6:.0f}M parameters"
            rows.append(
                [title, *measure(source if args.sources else folder / "sharded/last.ckpt", folder, args.rounds)]
            )
    print(f"CRC-32 from {checksums.crc32.__module__}")
    print_table(rows)


if __name__ == "__main__":
    main()
