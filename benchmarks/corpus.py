"""Peak memory while a corpus is tokenized and while an epoch of it is read, at two sizes.

python -m benchmarks.corpus [--megabytes 5 50] [--formats txt jsonl csv parquet]
"""

import argparse
import multiprocessing
import random
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import pandas
import psutil
from torch.utils.data import DataLoader, DistributedSampler

from lightning_memopt.recipes.text import TextData

TOKENIZER, SEQUENCE_LENGTH = "distilbert/distilgpt2", 1024


def write_corpus(path: Path, megabytes: int) -> None:
    """Documents of about 1,000 characters, all different, and in Parquet all in one row group."""
    words, generator = " ".join(topics.values()).split(), random.Random(0)
    texts, size = [], 0
    while size < megabytes * 10**6:
        texts.append(" ".join(generator.choices(words, k=160)))
        size += len(texts[-1])
    table = pandas.DataFrame({"text": texts})
    writers: dict[str, Callable[[], Any]] = {
        ".txt": lambda: path.write_text("\n".join(texts)),
        ".jsonl": lambda: table.to_json(path, orient="records", lines=True),
        ".csv": lambda: table.to_csv(path),
        ".parquet": lambda: table.to_parquet(path),
    }
    writers[path.suffix]()


def private_mib() -> float:
    """Without pages that are mapped from files, which the kernel takes back when it needs room."""
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 2**20


def measure(path: Path, reading: bool) -> tuple[float, float]:
    """The peak of private memory over that with the tokenizer loaded, and the CPU seconds."""
    data = TextData(str(path), TOKENIZER, SEQUENCE_LENGTH, 8, cache_dir=str(path.parent / "cache"))
    data.tokenizer("load")
    samples, done = [private_mib()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            samples.append(private_mib())

    (watcher := threading.Thread(target=watch)).start()
    start = time.process_time()
    loader = data.train_dataloader()
    if reading:
        sampler: Any = DistributedSampler(loader.dataset, 1, 0)  # as Lightning adds it
        for _ in DataLoader(loader.dataset, loader.batch_size, sampler=sampler, collate_fn=loader.collate_fn):
            pass
    done.set()
    watcher.join()
    return max(*samples, private_mib()) - samples[0], time.process_time() - start


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[5, 50])
    parser.add_argument("--formats", nargs="+", default=["txt", "jsonl", "csv", "parquet"])
    options = parser.parse_args()
    print("| Format | Text, MB | Tokenizing, MiB | Reading an epoch, MiB | Tokenizing, CPU s | Reading, CPU s |")
    print("| --- " * 6 + "|")
    for suffix in options.formats:
        for megabytes in options.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                in_own_process(write_corpus, path := Path(folder, f"corpus.{suffix}"), megabytes)
                first, second = (in_own_process(measure, path, reading) for reading in (False, True))
            cells = [suffix, megabytes, *(f"{value:.0f}" for pair in zip(first, second, strict=True) for value in pair)]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
