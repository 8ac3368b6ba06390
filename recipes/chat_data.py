"""Conversations and preference pairs as tokens, with labels on the assistant's turns alone."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import datasets
from torch.utils.data import DataLoader, DistributedSampler

from lightning_memopt import MemOptError
from lightning_memopt.errors import MemOptWarning
from lightning_memopt.recipes import conversations, tables
from lightning_memopt.recipes.batches import Batch, Example, LookingAhead, Packs, padded
from lightning_memopt.recipes.chat_template import Note, Tokenized, set_template, tokenize
from lightning_memopt.recipes.conversations import Record
from lightning_memopt.recipes.data import PreparedData, require_positive
from lightning_memopt.recipes.files import located
from lightning_memopt.recipes.pairs import IGNORED, sample_pairs
from lightning_memopt.recipes.tokenizer import fingerprint, load_tokenizer

_TOKENS = datasets.List(datasets.Value("int32"))
_SEQUENCE = {"tokens": _TOKENS, "labels": _TOKENS, "length": datasets.Value("int32")}


class _AnswerCutAway(MemOptError):
    """Says that a row has no answer within the length."""


class ChatData(PreparedData):
    """Without a `path` the task is to restore capitals and punctuation; without a `tokenizer` the tokens are bytes."""

    columns: ClassVar[tuple[str, ...]] = conversations.CHAT_COLUMNS
    features: ClassVar[dict[str, Any]] = _SEQUENCE
    expected: ClassVar[str] = "`messages`, `conversations`, `instruction` and `output`, or `prompt` and `completion`"

    def __init__(
        self,
        path: str | None = None,
        tokenizer: str | None = None,
        *,
        sequence_length: int = 1024,
        batch_size: int = 4,
        packing: bool = False,
        chat_template: str | None = None,
        skip_too_long: bool = False,
        shuffle: bool = True,
        format: Literal["jsonl", "csv", "parquet"] | None = None,
        validation_path: str | None = None,
        validation_share: float = 0.05,
        cache_dir: str | None = None,
    ) -> None:
        super().__init__(path, validation_path, validation_share, batch_size, cache_dir)
        require_positive(sequence_length=sequence_length)
        self.sequence_length, self.packing, self.skip_too_long = sequence_length, packing, skip_too_long
        self.shuffle, self.format = shuffle, format
        self._tokenizer_name, self._template = tokenizer, chat_template or (None if tokenizer else "plain")

    @cached_property
    def tokenizer(self) -> Any:
        set_template(tokenizer := load_tokenizer(self._tokenizer_name), self._template)
        return tokenizer

    # From files to examples

    def load(self, path: str | None) -> datasets.Dataset:
        files = self.files(path)
        sample = [] if files else self._sample()

        def examples() -> Iterator[Example]:
            counts, first_places = Counter[str](), dict[str, str]()
            is_empty = True

            def note(place: str, event: str) -> None:
                counts[event] += 1
                first_places.setdefault(event, place)

            for place, record in self._records(files) if files else (("the sample", record) for record in sample):
                with located(place):
                    try:
                        yield from self._examples(record, partial(note, place))
                        is_empty = False
                    except _AnswerCutAway:
                        if not self.skip_too_long:
                            raise
                        note(place, "left out, as `data.sequence_length` cuts the answer away")
            if is_empty:
                raise MemOptError(f"No answer in {path} begins within data.sequence_length={self.sequence_length}.")
            for event, place in first_places.items():
                count = counts[event]
                rows = f"1 row, at {place}, is" if count == 1 else f"{count} rows, the first at {place}, are"
                warnings.warn(f"{rows} {event}.", MemOptWarning, stacklevel=1)

        tokenizer = self.tokenizer
        key = (sample, fingerprint(tokenizer), tokenizer.chat_template, tokenizer.special_tokens_map, self.format)
        features = self.features | {"question": datasets.Value("string")}
        return self.cached(examples, features, files, *key, self.sequence_length, self.skip_too_long)

    def _records(self, files: list[Path]) -> Iterator[tuple[str, Record]]:
        for file in files:
            format = self.format or tables.format_of(file)
            yield from tables.read_records(file, format, self.columns, conversations.OTHER_COLUMNS, self.expected)

    def _sample(self) -> list[Record]:
        return [{"prompt": source, "completion": target} for source, target in sample_pairs()]

    def _examples(self, record: Record, note: Note) -> list[Example]:
        conversation = conversations.conversation_of(record)
        sequences = tokenize(self.tokenizer, conversation, self.sequence_length, note)
        kept = [each for each in sequences if any(each.is_learned[: self.sequence_length])] or sequences[:1]
        examples = [self._cut(each) | {"question": conversation.question} for each in kept]
        self._note_cut(sequences, note)
        return examples

    def _cut(self, sequence: Tokenized) -> Example:
        if True not in sequence.is_learned[: self.sequence_length]:
            start = sequence.is_learned.index(True) if any(sequence.is_learned) else f"over {len(sequence.tokens)}"
            raise _AnswerCutAway(
                f"the answer begins after {start} tokens, so data.sequence_length={self.sequence_length} cuts it away. "
                f"Raise that{f' to {len(sequence.tokens)}' * sequence.is_whole}, or leave such rows out with "
                "data.skip_too_long=true."
            )
        tokens = sequence.tokens[: self.sequence_length]
        labels = [token if flag else IGNORED for token, flag in zip(tokens, sequence.is_learned, strict=False)]
        return {"tokens": tokens, "labels": labels, "length": len(tokens)}

    def _note_cut(self, sequences: list[Tokenized], note: Note) -> None:
        if any(len(each.tokens) > self.sequence_length for each in sequences):
            note(f"cut to data.sequence_length={self.sequence_length}, and the rest of the answers is not learned")

    def prompts(self, count: int) -> list[tuple[str, list[int]]]:
        """Returns a few questions, held-out ones first, each with the tokens that come before its answer."""
        chosen = [split[index] for split in reversed(self._splits) for index in range(min(count, len(split)))]
        prompts = []
        for example in chosen[:count]:
            sequence = example.get("chosen", example)
            start = next(index for index, label in enumerate(sequence["labels"]) if label != IGNORED)
            prompts.append((example["question"], sequence["tokens"][:start]))
        return prompts

    # From examples to batches

    def example_batch(self) -> Batch:
        full = {"tokens": [0] * self.sequence_length, "labels": [0] * self.sequence_length}
        half = {key: value[: self.sequence_length // 2] for key, value in full.items()}
        return self.collator()([[half, half] if self.packing else full] * self.batch_size)

    def collator(self) -> Callable[[list[Any]], Batch]:
        return partial(_conversations, self.sequence_length, self.packing)

    def _loader(self, examples: Any, *, shuffle: bool) -> DataLoader[Any]:
        rows = Packs(examples, self.sequence_length) if self.packing else examples
        if not shuffle:
            return DataLoader(rows, self.batch_size, collate_fn=self.collator())
        # One device shuffles as several do, so that a global batch has the same rows on any number of them.
        layout = self.trainer and self.trainer.distributed_sampler_kwargs
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        sampler: Any = DistributedSampler(
            rows, **layout or {"num_replicas": 1, "rank": 0}, shuffle=self.shuffle, seed=seed
        )
        return LookingAhead(rows, self.batch_size, sampler=sampler, collate_fn=self.collator(), reach=self._reach)

    def _reach(self) -> int:
        return self.trainer.accumulate_grad_batches if self.trainer else 1


class PreferenceData(ChatData):
    """Reads `chosen` and `rejected`. A batch has the chosen sequences, and then as many rejected ones."""

    columns = conversations.PREFERENCE_COLUMNS
    features: ClassVar[dict[str, Any]] = {"chosen": _SEQUENCE, "rejected": _SEQUENCE}
    expected = "`chosen` and `rejected`"

    def _sample(self) -> list[Record]:
        return [{"prompt": source, "chosen": target, "rejected": source} for source, target in sample_pairs()]

    def _examples(self, record: Record, note: Note) -> list[Example]:
        pair = conversations.preference_of(record)
        sequences = [
            sequence for side in pair for sequence in tokenize(self.tokenizer, side, self.sequence_length, note)
        ]
        if len(sequences) > 2:
            raise MemOptError(
                "`chosen` and `rejected` go on for several turns after they differ, and the chat template writes a "
                "turn otherwise once more follow. Let them differ in their last turn only."
            )
        chosen, rejected = map(self._cut, sequences)
        self._note_cut(sequences, note)
        return [{"chosen": chosen, "rejected": rejected, "question": pair[0].question}]

    def example_batch(self) -> Batch:
        full = {"tokens": [0] * self.sequence_length, "labels": [0] * self.sequence_length}
        return self.collator()([{"chosen": full, "rejected": full}] * self.batch_size)

    def collator(self) -> Callable[[list[Any]], Batch]:
        return partial(_pairs, self.sequence_length)

    def load(self, path: str | None) -> datasets.Dataset:
        if self.packing:
            raise MemOptError("Preference pairs are padded, not packed. Leave `data.packing` unset.")
        return super().load(path)


def _conversations(longest: int, is_packed: bool, rows: list[Any]) -> Batch:
    batch = padded(rows if is_packed else [[row] for row in rows], longest, is_packed=is_packed)
    return batch | {"count": int((batch["targets"] != IGNORED).sum())}


def _pairs(longest: int, pairs: list[Example]) -> Batch:
    return padded([[pair[side]] for side in ("chosen", "rejected") for pair in pairs], longest) | {"count": len(pairs)}
