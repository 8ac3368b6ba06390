"""Whether memory creeps over many steps, and how it grows with the length of a sequence.

python -m benchmarks.growth
"""

import argparse
import multiprocessing
from functools import partial
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader

from benchmarks.harness import (
    MIB,
    LanguageModel,
    Variant,
    bare_trainer,
    compare,
    free_port,
    join_ranks,
    memory,
    print_table,
    reset_peak_memory,
)
from benchmarks.step import network
from lightning_memopt import MemOptStrategy

WINDOWS = 6
LENGTHS = (512, 1024, 2560, 5120)
NARROW = {"n_layer": 4, "n_embd": 128, "n_head": 4, "vocab_size": 8192}


class Peaks(L.Callback):
    def __init__(self, window: int) -> None:
        self._window = window
        self.of_windows: list[int] = []

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        if trainer.global_step % self._window == 0:
            self.of_windows.append(memory("VmHWM"))
            reset_peak_memory()


def peaks_over_varying_lengths(recompute: str, window: int) -> list[int]:
    join_ranks(0, 1, free_port())
    torch.manual_seed(0)
    lengths = torch.randint(32, 385, (WINDOWS * window,))
    lengths[::window] = 384  # so that the windows compare
    batches = [torch.randint(NARROW["vocab_size"], (2, length)) for length in lengths.tolist()]
    peaks = Peaks(window)
    trainer = bare_trainer(
        strategy=MemOptStrategy(recompute=recompute), max_epochs=1, callbacks=[peaks], accelerator="cpu"
    )
    trainer.fit(LanguageModel(network("distilgpt2", **NARROW)), DataLoader(batches, batch_size=None))
    return peaks.of_windows


def shallow(model: str) -> tuple[LanguageModel, Any]:
    net = network(model, num_hidden_layers=2, max_position_embeddings=max(LENGTHS))
    return LanguageModel(net), MemOptStrategy(engine="ort", recompute="layer")


def working_memory(model: str, length: int) -> float:
    (result,) = compare({model: Variant(partial(shallow, model), (1, length))}, steps=1).values()
    with torch.device("meta"):
        state = 16 * sum(weight.numel() for weight in shallow(model)[0].parameters())
    return (result.peak - result.imports - state) / MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--window", type=int, default=50, help="steps")
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS, help=f"up to {max(LENGTHS)}")
    args = parser.parse_args()

    rows = [["Peak up to step", *(str(args.window * (index + 1)) for index in range(WINDOWS))]]
    for recompute in ("selective", "layer"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peaks = pool.apply(peaks_over_varying_lengths, [recompute, args.window])
        rows.append([f'`"{recompute}"`', *(f"{peak / MIB:,.0f}" for peak in peaks)])
    print_table(rows)
    print(flush=True)
    rows = [
        [model, *(f"{working_memory(model, length):,.0f}" for length in args.lengths)]
        for model in ("smollm2", "distilgpt2")
    ]
    print_table([["Working memory at a length of", *(f"{length:,}" for length in args.lengths)], *rows])


if __name__ == "__main__":
    main()
