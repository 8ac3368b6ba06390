"""The chat and DPO recipes against TRL's trainers: the losses on the same batches, and the peak memory of each process.

python -m benchmarks.chat
python -m benchmarks.chat --recipes dpo --steps 3
python -m benchmarks.chat --facts
"""

import argparse
import contextlib
import csv
import io
import itertools
import json
import multiprocessing
import os
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 2**20
RATES = {"chat": 2e-5, "dpo": 1e-6}  # TRL's defaults
BATCH_SIZES = {"chat": 2, "dpo": 1}

# Libraries are imported where they are used, so that neither side's process holds the other's.


def peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def rows_for(recipe: str, count: int, words: int) -> list[dict[str, Any]]:
    """Asks for the continuation of passages of Python's language reference, which vary in length."""
    text, draw, rows = iter(" ".join(topics.values()).split()), random.Random(0), []

    def turn(role: str, length: int, before: str = "") -> list[dict[str, str]]:
        return [{"role": role, "content": before + " ".join(itertools.islice(text, draw.randint(length // 2, length)))}]

    for _ in range(count):
        prompt, answer = turn("user", words // 3, "Go on: "), turn("assistant", 2 * words // 3)
        if recipe == "chat":
            rows.append({"messages": prompt + answer})
        else:
            rows.append({"prompt": prompt, "chosen": answer, "rejected": turn("assistant", 2 * words // 3)})
    return rows


def with_trl(recipe: str, rows: list[dict[str, Any]], folder: Path) -> tuple[list[float], int]:
    """Keeps TRL's savings, which are recompute and a chunked loss. The precision is float32, as in the recipes."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import datasets
    import trl

    settings = {"output_dir": str(folder / "trl"), "use_cpu": True, "bf16": False, "report_to": "none"}
    settings |= {"model_init_kwargs": {"dtype": "float32"}, "learning_rate": RATES[recipe], "num_train_epochs": 1}
    settings |= {"per_device_train_batch_size": BATCH_SIZES[recipe], "train_sampling_strategy": "sequential"}
    settings |= {"logging_steps": 1, "disable_tqdm": True}
    config = trl.SFTConfig(assistant_only_loss=True, **settings) if recipe == "chat" else trl.DPOConfig(**settings)
    kind = trl.SFTTrainer if recipe == "chat" else trl.DPOTrainer
    trainer = kind(MODEL, args=config, train_dataset=datasets.Dataset.from_list(rows))
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], peak()


def with_recipe(recipe: str, rows: list[dict[str, Any]], folder: Path, overrides: list[str]) -> tuple[list[float], int]:
    """The peak includes loading, the checkpoint, the export and the sample replies."""
    from lightning_memopt.cli.config import compose
    from lightning_memopt.cli.train import train

    (folder / "data.json").write_text(json.dumps(rows))
    paths = {"data.path": "data.json", "data.cache_dir": "cache", "run_dir": "run", "export_dir": "exported"}
    settings = [f"recipe={recipe}", "trainer.accelerator=cpu", "data.validation_share=0"]
    settings += ["trainer.log_every_n_steps=1", "trainer.enable_progress_bar=false"]
    train(compose([*settings, *(f"{key}='{folder / name}'" for key, name in paths.items()), *overrides]))
    with next((folder / "run").rglob("metrics.csv")).open() as file:
        return [float(row["loss"]) for row in csv.DictReader(file) if row["loss"]], peak()


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def compare(recipe: str, steps: int, words: int, share: float, folder: Path) -> str:
    rows = rows_for(recipe, steps * BATCH_SIZES[recipe], words)
    expected, theirs = in_own_process(with_trl, recipe, rows, folder)
    print(f"TRL: {expected}, {theirs // MIB:,} MiB", flush=True)
    as_trl = [f"model.learning_rate={RATES[recipe]}", "model.weight_decay=0", "data.shuffle=false"]
    as_trl += [f"data.batch_size={BATCH_SIZES[recipe]}"]
    budget = int(share * theirs) // MIB
    saving = [f"strategy.memory_budget={budget}MiB", f"strategy.offload_path='{folder}'"]
    losses, ours = in_own_process(with_recipe, recipe, rows, folder, as_trl + saving)
    print(f"Ours: {losses}, {ours // MIB:,} MiB", flush=True)
    difference = max(abs(loss / other - 1) for loss, other in zip(losses, expected, strict=True))
    cells = [f"{theirs // MIB:,}", f"{budget:,}", f"{ours // MIB:,}", f"{ours / theirs:.2f}x", f"{difference:.0e}"]
    return f"| `{recipe}` | {' | '.join(cells)} |"


def recall(folder: Path, overrides: list[str]) -> str:
    """Tunes on 36 made-up facts, and asks the export and the original for each."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    draw, syllables = random.Random(0), ["ka", "lo", "mir", "zu", "ven", "tor", "bi", "sha", "dun", "rel"]
    names = ["".join(parts).title() for parts in draw.sample(list(itertools.permutations(syllables, 3)), 72)]
    facts = {f"What is the capital of {land}?": f"{city}." for land, city in zip(names[::2], names[1::2], strict=True)}
    rows = [{"prompt": question, "completion": answer} for question, answer in facts.items()]
    in_own_process(with_recipe, "chat", rows, folder, overrides)

    def known(name: str | Path) -> int:
        model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
        tokenizer.padding_side = "left"
        chats = [[{"role": "user", "content": question}] for question in facts]
        batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = model.generate(**batch, max_new_tokens=12, do_sample=False)[:, batch["input_ids"].shape[1] :]
        replies = tokenizer.batch_decode(output, skip_special_tokens=True)
        return sum(reply == answer for reply, answer in zip(replies, facts.values(), strict=True))

    return f"Of {len(facts)} facts the original repeats {known(MODEL)}, and the export {known(folder / 'exported')}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--recipes", nargs="+", choices=RATES, default=list(RATES))
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--words", type=int, default=180, help="the most in a conversation")
    parser.add_argument("--share", type=float, default=0.45, help="of TRL's peak, as the budget")
    parser.add_argument("--facts", nargs="*", metavar="KEY=VALUE", help="instead, tune on facts and ask for them")
    arguments = parser.parse_args()
    if arguments.facts is not None:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            print(
                recall(Path(folder).absolute(), ["trainer.max_epochs=8", "model.learning_rate=3e-4", *arguments.facts])
            )
        return
    lines = [
        "| | TRL's peak | Our budget | Our peak | Ratio | Largest relative difference of a loss |",
        "| --- " * 6 + "|",
    ]
    for recipe in arguments.recipes:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            lines.append(compare(recipe, arguments.steps, arguments.words, arguments.share, Path(folder).absolute()))
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
