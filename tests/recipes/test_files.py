"""Files as people save them give the tokens of the clean one, or an error with the file, the line and the cause."""

import ctypes
import gzip
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from lightning_memopt import MemOptError
from lightning_memopt.errors import MemOptWarning
from lightning_memopt.recipes import json_rows
from lightning_memopt.recipes.files import LONGEST_ROW
from lightning_memopt.recipes.pairs import PairData
from lightning_memopt.recipes.text import TextData, read_text

TEXTS = ["Café, thé; et “lait”", 'She said "no"\nand left', "2020-01-01", "NA", "007"]
CSV = 'id,text\n1,"Café, thé; et “lait”"\n2,"She said ""no""\nand left"\n3,2020-01-01\n4,NA\n5,007\n'
SEMICOLONS = 'id;text\n1;"Café, thé; et “lait”"\n2;"She said ""no""\nand left"\n3;2020-01-01\n4;NA\n5;007\n'
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
PARQUET = pandas.DataFrame({"id": range(6), "Text": [None, *TEXTS]}).to_parquet()


def write(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def tokens_of(path, **settings):
    data = TextData(path, sequence_length=1, batch_size=1 << 20, **settings)
    return torch.cat(
        [loader.collate_fn(list(loader.dataset)) for loader in (data.train_dataloader(), data.val_dataloader())]
    ).flatten()


def documents_of(path, **settings):
    return bytes(tokens_of(path, **settings).tolist()).decode().split("\0")


SAVED = {
    "clean.csv": CSV,
    "excel.CSV": SEMICOLONS.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.tsv": SEMICOLONS.replace("id;", "id\t").replace(';"', '\t"').replace(";2", "\t2").replace(";N", "\tN")
    .replace(";0", "\t0").encode("utf-16"),
    "title.csv": "sep=;\nAll the text;\n\n" + SEMICOLONS,
    "blank rows.csv": CSV.replace("\n3", "\n\n,\n9, \n3") + "\n\n",
    "header.csv": CSV.replace("id,text", "ID, Text ").replace("\n3", "\nID,Text\n3"),
    "one column.csv": 'text\nCafé, thé; et “lait”\n"She said ""no""\nand left"\n2020-01-01\nNA\n007',
    "mes données [1]/été.jsonl": JSONL,
    "windows.jsonl": JSONL.replace('"text"', '"TEXT"').replace("}\n", "}\r\n\r\n").encode("utf-16"),
    "joined.ndjson": JSONL.replace('{"id', '\ufeff{"id') + '{"text": null}',
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "table.parquet": PARQUET,
}  # fmt: skip


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it(name):
    assert documents_of(write(name, SAVED[name])) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_editors_save_it(encoding):
    write("text", "café\r\n\r\nthé\r".encode(encoding))
    assert [read_text(Path("text"))] == documents_of("text") == ["café\n\nthé\n"]


BROKEN = {
    "absent.txt": (None, "cannot be read: No such file"),
    "latin.txt": (b"one\n" * 9000 + b"caf\xe9", "line 9001: this is not UTF-8"),
    "unmarked.txt": (b"a\0b\0", "line 1: there is a NUL"),
    "short.txt": ("short", "has 5 tokens"),
    "comma.csv": (CSV.replace("NA", "one, two"), "line 6: the row has 3 cells, and the header has 2"),
    "first.csv": ("id,text\n1,one, two\n", "line 2: the row has 3 cells"),
    "few.csv": (CSV + "6\n", "line 8: the row has 1 cells"),
    "quote.csv": (CSV.replace("NA", '"NA'), "line 6: a quoted cell does not end"),
    "column.csv": ("kind;body\ntext;a\n", "line 1: there is no column `text`; it has 'kind', 'body'"),
    "twice.csv": ("Text,TEXT\na,b\n", "line 1: 2 columns are named `text`"),
    "empty.csv": ("", "no column `text`; it has none"),
    "no rows.csv": ("text\n\n", "has no rows"),
    "cut.jsonl": ("\n" + JSONL[:-5], "line 6: this is not valid JSON"),
    "key.jsonl": (JSONL + '{"body": "a"}', "line 6: there is no column `text`; it has 'body'"),
    "chat.jsonl": ('{"text": [{"role": "user"}]}', "line 1: `text` is a list"),
    "string.jsonl": ('"a"', "line 1: this is not an object"),
    "emoji.jsonl": ('{"text": "\\ud83d"}', "line 1: `text` has half of a surrogate pair"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "cannot be read: Compressed file ended"),
    "cut.parquet": (PARQUET[:-9], "is not a whole Parquet file"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named(name):
    content, message = BROKEN[name]
    data = TextData(name if content is None else write(name, content))
    with pytest.raises(MemOptError, match=f"^{name}.*{message}"):
        data.prepare_data()


def test_a_folder_or_a_pattern_is_read_in_the_order_of_its_names():
    files = {"b/2.jsonl": '{"text": "three"}', "b/1.txt": "two", "a.md": "one", "code.py": "pass"}
    for name, content in (files | {"README.md": "about", ".git/x.txt": "hidden", "._a.md": b"\0"}).items():
        write(f"corpus/{name}", content)
    with pytest.warns(MemOptWarning, match="1 files of other kinds, such as corpus/code.py"):
        assert documents_of("corpus") == ["one", "two", "three"]
    assert documents_of("corpus/**/*.py") == ["pass"]
    assert documents_of("corpus/b", format="text") == ["two", '{"text": "three"}']
    with pytest.raises(MemOptError, match="no files at corpus/c"):
        documents_of("corpus/c*.csv")


def save_tokenizer(text, size=300):
    """A byte-level BPE that puts `<s>` before a text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.train_from_iterator(
        [text], trainers.BpeTrainer(vocab_size=size, special_tokens=["<s>", "</s>"], show_progress=False)
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained("tokenizer")
    return tokenizer


def test_tokens_are_those_of_each_whole_document_and_the_end_is_held_out(monkeypatch):
    monkeypatch.setattr("lightning_memopt.recipes.text._PIECE", 200)
    monkeypatch.setattr("lightning_memopt.recipes.tokenizer._BATCH", 1000)
    text = Path(json.__file__).read_text().replace("    ", " ")
    tokenizer = save_tokenizer(text)
    write("corpus/a.txt", text)
    write("corpus/b.txt", text[:999])
    expected = [*tokenizer.encode(text).ids, 1, *tokenizer.encode(text[:999]).ids]
    expected = torch.tensor(expected[: len(expected) // 16 * 16]).view(-1, 16)

    data = TextData("corpus", "tokenizer", 16, batch_size=4)
    assert [row["tokens"] for row in data.train_dataloader().dataset] == expected[: -round(len(expected) / 20)].tolist()
    assert torch.equal(torch.cat(list(data.val_dataloader())), expected[-round(len(expected) / 20) :])
    assert next(iter(data.train_dataloader())).shape == data.example_batch().shape


def test_the_cache_is_used_until_the_contents_or_a_setting_change(capfd):
    write("a.csv", "text,other\nfirst,FIRST\n")
    saved = Path("a.csv").stat()
    assert documents_of("a.csv", cache_dir="cache") == ["first"]
    assert documents_of(write("copy.csv", Path("a.csv").read_text()), cache_dir="cache") == ["first"]
    assert len(list(Path("cache").rglob("*.arrow"))) == 1
    write("a.csv", "text,other\nlater,LATER\n")
    os.utime("a.csv", ns=(saved.st_atime_ns, saved.st_mtime_ns))
    assert documents_of("a.csv", cache_dir="cache") == ["later"]
    assert documents_of("a.csv", cache_dir="cache", column="other") == ["LATER"]
    assert capfd.readouterr() == ("", "")

    for size in (10, 20):
        expected = save_tokenizer("later", size).encode("later").ids
        assert tokens_of("a.csv", cache_dir="cache", tokenizer="tokenizer").tolist() == expected
    with pytest.raises(MemOptError, match=r"data\.cache_dir=a\.csv cannot be written"):
        documents_of("a.csv", cache_dir="a.csv")


DAMAGE = {
    "removed": Path.unlink,
    "cut": lambda file: os.truncate(file, file.stat().st_size // 2),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "one token": lambda file: file.write_bytes(file.read_bytes().replace(b"x\0\0\0", bytes(4))),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_rebuilt(damage, monkeypatch):
    monkeypatch.setattr("lightning_memopt.inputs.fingerprints._COARSEST_CLOCK", 0)
    for _ in range(2):
        assert documents_of(write("a.txt", "the fox"), cache_dir="cache") == ["the fox"]
    for file in [*Path("cache").rglob("*.arrow"), *Path("cache").rglob("*.json")][
        : 1 if damage == "one token" else None
    ]:
        DAMAGE[damage](file)
    assert documents_of("a.txt", cache_dir="cache") == ["the fox"]


def test_a_whole_cache_serves_from_a_read_only_folder():
    def as_a_user():
        documents_of(write("a.txt", "the fox"), cache_dir="cache")
        for path in [Path(), *Path().rglob("*")]:
            path.chmod(0o555)
        if not os.geteuid():  # root may write anywhere, unless it gives that up
            header, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
            assert ctypes.CDLL(None).capset(header, no_capabilities) == 0
        with pytest.raises(MemOptError, match="cache_dir=cache cannot be written"):
            documents_of("a.txt", cache_dir="cache", column="other")
        return documents_of("a.txt", cache_dir="cache")

    with ThreadPoolExecutor(1) as thread:  # which alone loses its capabilities
        assert thread.submit(as_a_user).result() == ["the fox"]


def test_a_file_that_is_edited_while_it_is_read_is_not_cached(monkeypatch):
    usual = TextData._documents
    monkeypatch.setattr(TextData, "_documents", lambda *args: write("a.txt", "after") and usual(*args))
    with pytest.raises(MemOptError, match=r"a\.txt changed while it was read"):
        documents_of(write("a.txt", "before"))
    monkeypatch.setattr(TextData, "_documents", usual)
    assert documents_of(write("a.txt", "before")) == ["before"]


def test_validation_files_in_the_training_folder_are_not_trained_on():
    write("corpus/a.txt", "one")
    assert documents_of("corpus", validation_path=write("corpus/b.txt", "two")) == ["onetwo"]


def test_what_only_looks_like_output_or_a_copy_is_read():
    for name in ("blobs/3f", "license/b.txt", "version_2/c.txt", "logs/version_0/metrics.csv"):
        write(f"corpus/{name}", name)
    write("corpus/version_2/metrics.csv", "text\nrow")
    Path("corpus/a.txt").symlink_to("blobs/3f")
    assert documents_of("corpus") == ["blobs/3f", "license/b.txt", "version_2/c.txt", "row"]


def nested(depth):
    return "[" * depth + "]" * depth


ROWS = {
    "a.jsonl": lambda row: f'{{"text": "a"}}\n\n{row}\n',
    "a.json": lambda row: f'[{{"text": "a"}},\n\n{row}]',
}


@pytest.mark.parametrize("name", ROWS)
def test_a_row_past_a_limit_is_refused_with_its_line(name):
    assert documents_of(write(name, ROWS[name](f'{{"text": "b", "other": {nested(99)}}}'))) == ["a", "b"]
    for value, cause in [(nested(100), "100 levels"), (nested(10**6), "100 levels"), ("1" * 5000, "digits")]:
        with pytest.raises(MemOptError, match=f"^{name}, line 3: .*{cause}"):
            documents_of(write(name, ROWS[name](f'{{"text": "b", "other": {value}}}')))


@pytest.mark.parametrize("name", [*ROWS, "a.csv", "a.parquet"])
def test_a_row_that_is_too_long_is_refused_with_its_line(name):
    text = ("x" * 1023 + "\n" * (name == "a.csv")) * (LONGEST_ROW // 1000)
    if name == "a.parquet":
        pandas.DataFrame({"text": ["a", "b", text]}).to_parquet(name)
    else:
        write(name, ROWS[name](f'{{"text": "{text}"}}') if name in ROWS else f'text\na\n"{text}"')
    with pytest.raises(MemOptError, match=f"^{name}, (line|row) 3: .*more than 67,108,864 characters"):
        documents_of(name)


def test_an_array_is_read_a_few_characters_at_a_time_as_json_reads_it(monkeypatch):
    monkeypatch.setattr(json_rows, "_PIECE", 3)
    rows = [{"text": text, "more": [1.5e-7, None, True, {"é": -12345678901234567890}]} for text in [*TEXTS, "😀" * 40]]
    text = json.dumps(rows, indent=1)
    assert [row for _, row in json_rows.rows(Path(write("a.json", text)))] == rows
    generator = random.Random(0)
    for position in generator.sample(range(1, len(text)), 60):
        for broken in (text[:position], text[:position] + text[position + 1 :], text + "\n]"):
            try:
                expected = json.loads(broken, strict=False)
            except json.JSONDecodeError:
                with pytest.raises(MemOptError, match=r"a\.json, line \d+: this is not valid JSON"):
                    list(json_rows.rows(Path(write("a.json", broken))))
            else:
                assert [row for _, row in json_rows.rows(Path(write("a.json", broken)))] == expected


def test_of_a_long_pair_only_the_start_is_tokenized(monkeypatch):
    text = Path(json.__file__).read_text()
    expected = [*save_tokenizer(text).encode(text).ids[:49], 1]
    write("a.jsonl", json.dumps({"source": text * 100, "target": text}))
    data = PairData("a.jsonl", "tokenizer", source_length=50, target_length=50)
    lengths = tokenized_lengths(data.tokenizer, monkeypatch)
    with pytest.warns(MemOptWarning, match="1 pairs of a.jsonl were cut"):
        assert list(data.load("a.jsonl")) == [{"source": expected, "target": expected}]
    assert 0 < max(lengths) < 1000


def tokenized_lengths(tokenizer, monkeypatch):
    """Fills with the length of each text that it gets."""
    lengths, usual = [], tokenizer._encode_plus

    def encode(text, **settings):
        lengths.extend(map(len, [text] if isinstance(text, str) else text))
        return usual(text, **settings)

    monkeypatch.setattr(tokenizer, "_encode_plus", encode)
    return lengths


def test_pairs_are_cut_ended_and_padded():
    write("train.csv", "Target;Source\nb;a\n")
    write("val.jsonl", '{"source": "abcdef", "target": "x"}\n{"source": "a", "target": "xy"}')
    data = PairData("train.csv", source_length=4, target_length=3, validation_path="val.jsonl")
    with pytest.warns(MemOptWarning, match="1 pairs of val.jsonl were cut"):
        [batch] = data.val_dataloader()
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "input_ids": [[97, 98, 99, 0], [97, 0, 0, 0]],
        "attention_mask": [[1, 1, 1, 1], [1, 1, 0, 0]],
        "labels": [[120, 0, -100], [120, 121, 0]],
    }
    assert all(tensor.shape == batch[name].shape for name, tensor in data.example_batch().items())
    assert list(data.train_dataloader().dataset) == [{"source": [97, 0], "target": [98, 0]}]
    with pytest.raises(MemOptError, match=r"half\.csv, line 3: `target` is empty"):
        PairData(write("half.csv", "source,target\na,b\nc,\n")).prepare_data()
    with pytest.raises(MemOptError, match="too few examples"):
        PairData("train.csv").prepare_data()
