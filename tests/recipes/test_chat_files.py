"""Conversations in any layout, saved in any way, give the clean file's tokens, or an error with the line."""

import json
from importlib.resources import files
from pathlib import Path

import datasets
import pandas
import pyarrow.json
import pyarrow.parquet
import pytest

from lightning_memopt import MemOptError
from lightning_memopt.errors import MemOptWarning
from lightning_memopt.recipes.chat_data import ChatData, PreferenceData
from lightning_memopt.recipes.tokenizer import load_tokenizer
from tests.recipes.test_files import tokenized_lengths, write

PAIRS = [("Translate:\n\nthé, “lait”", 'Tea; "milk"'), ("Bond?", "007")]
EXPECTED = [(f"User:\n{question}\nAssistant:\n{answer}\0", f"{answer}\0") for question, answer in PAIRS]


def turns(*texts, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, (roles[index % 2], text), strict=True)) for index, text in enumerate(texts)]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def texts(example):
    return bytes(example["tokens"]).decode(), bytes(label for label in example["labels"] if label >= 0).decode()


def read(path, **settings):
    return [texts(example) for example in ChatData(path, **settings).load(path)]


def template(name):
    return str(files(pytest.importorskip("trl")) / "chat_templates" / f"{name}.jinja")


MESSAGES = [{"messages": turns(*pair)} for pair in PAIRS]
SHAREGPT = [{"conversations": turns(*pair, roles=("human", "gpt"), keys=("from", "value"))} for pair in PAIRS]
ALPACA = [
    {"instruction": "Translate:", "input": "thé, “lait”", "output": PAIRS[0][1]},
    {"instruction": "Bond?", "input": "", "output": "007"},
]
COMPLETIONS = [{"prompt": question, "completion": answer} for question, answer in PAIRS]
AS_PARTS = [{"messages": turns(*([{"type": "text", "text": text}] for text in pair))} for pair in PAIRS]
SAVED = {
    "messages.jsonl": lines(MESSAGES),
    "sharegpt.json": json.dumps(SHAREGPT, indent=2),
    "alpaca.json": json.dumps(ALPACA),
    "completions.jsonl": lines(COMPLETIONS),
    "turns.jsonl": lines({"prompt": turns(*pair)[:1], "completion": turns(*pair)[1:]} for pair in PAIRS),
    "mixed.jsonl": lines([ALPACA[0], SHAREGPT[1]]),
    "parts.jsonl": lines(AS_PARTS),
    "windows.jsonl": lines(MESSAGES).replace('"user"', '"User"').replace("}\n", "}\r\n\r\n").encode("utf-16"),
    "excel.csv": pandas.DataFrame(ALPACA).rename(columns=str.title).to_csv(sep=";").encode("utf-8-sig"),
    "json cells.csv": pandas.DataFrame({"messages": [json.dumps(row["messages"]) for row in MESSAGES]}).to_csv(),
    "mixed.parquet": pandas.DataFrame([MESSAGES[0], COMPLETIONS[1]]).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_layout_gives_the_same_tokens(name):
    assert read(write(name, SAVED[name])) == EXPECTED


def test_only_the_answers_that_the_row_asks_for_are_learned():
    four = turns("a", "b", "c", "d")
    rows = [
        {"messages": four, "system": "s"},
        {"messages": [four[0], four[1] | {"weight": 0}, *four[2:]]},
        {"prompt": four[:3], "completion": "d"},
        {"instruction": "c", "output": "d", "history": [["a", "b"]]},
    ]
    text = "User:\na\nAssistant:\nb\0User:\nc\nAssistant:\nd\0"
    assert read(write("a.jsonl", lines(rows))) == [(f"System:\ns\n{text}", "b\0d\0"), *[(text, "d\0")] * 3]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": turns("a", "b", roles=("user", "bot"))}, "message 2 of `messages` has the unknown role 'bot'"),
        ({"messages": turns("a", "b", keys=("speaker", "content"))}, "message 1 of `messages` has no role"),
        ({"messages": turns("a", "b", keys=("role", "text"))}, "message 1 of `messages` has no content"),
        ({"messages": turns("a")}, "the conversation has no turn of the assistant"),
        ({"messages": turns([{"type": "image"}], "b")}, "message 1 of `messages` has a part that is not text"),
        ({"messages": turns("a" * 50, "b")}, "the answer begins after 68 tokens.*Raise that to 70"),
        ({"prompt": str(turns("a")), "completion": "b"}, "`prompt` must be a list, or one written as JSON"),
        ({"instruction": "a", "output": " "}, "`output` is missing or empty"),
        ({"text": "a"}, "there must be `messages`, .* it has 'text'"),
        (
            {"messages": [*turns("a"), {"role": "assistant", "tool_calls": [{"name": "f"}]}]},
            "message 2 has `tool_calls`, which the chat template leaves out",
        ),
    ],
)
def test_a_faulty_row_is_named_with_its_line(row, message):
    with pytest.raises(MemOptError, match=f"a.jsonl, line 3: {message}"):
        read(write("a.jsonl", lines(MESSAGES) + lines([row])), sequence_length=64)


def test_rows_that_are_cut_or_left_out_are_counted():
    path = write("a.jsonl", lines({"messages": turns(*pair)} for pair in [("a", "bcd"), ("a" * 9, "b"), ("e", "fgh")]))
    with pytest.warns(MemOptWarning) as caught:
        assert [answer for _, answer in read(path, sequence_length=21, skip_too_long=True)] == ["bc", "fg"]
    cut, skipped = (str(warning.message) for warning in caught if warning.category is MemOptWarning)
    assert cut.startswith("2 rows, the first at a.jsonl, line 1, are cut")
    assert skipped.startswith("1 row, at a.jsonl, line 2, is left out")


def test_a_template_that_is_absent_fails_or_ends_no_answer_is_named():
    path = write("a.jsonl", lines(MESSAGES))
    load_tokenizer(None).save_pretrained("base")
    with pytest.raises(MemOptError, match="The tokenizer of base has no chat template"):
        read(path, tokenizer="base")
    assert read(path, tokenizer="base", chat_template="plain") == EXPECTED
    with pytest.raises(MemOptError, match="line 1: the chat template fails on this conversation: No users"):
        read(path, chat_template=write("t.jinja", "{{ raise_exception('No users') }}"))
    with pytest.warns(MemOptWarning, match="will not learn to stop"):
        read(path, chat_template=write("t.jinja", "{% for each in messages %}{{ each.content }}{% endfor %}"))


@pytest.mark.parametrize("family", ["smollm2", "llama3", "gemma", "mistral", "qwen2_5", "phi4"])
def test_a_template_without_marks_gives_the_tokens_that_trl_marks(family):
    messages = turns("One?", "First.", "Two?", "Second.")
    tokenizer = load_tokenizer(None)
    tokenizer.bos_token = "\x02"
    tokenizer.save_pretrained("base")
    marked = Path(template(f"{family}_training")).read_text()
    expected = tokenizer.apply_chat_template(messages, chat_template=marked, return_assistant_tokens_mask=True)
    path = write("a.jsonl", lines([{"messages": messages}]))
    [example] = ChatData(tokenizer="base", chat_template=template(family)).load(path)
    assert example["tokens"] == expected["input_ids"]
    assert [label >= 0 for label in example["labels"]] == expected["assistant_masks"]


def test_a_turn_that_the_template_rewrites_later_is_learned_as_the_model_must_produce_it():
    path = write("a.jsonl", lines([{"messages": turns("a", "<think>\nx\n</think>\n\nb", "c", "d")}]))
    with pytest.warns(MemOptWarning, match="several sequences"):
        first, second = read(path, chat_template=template("qwen3"))
    assert first[1] == "<think>\nx\n</think>\n\nb<|im_end|>\n"
    assert "assistant\nb<|im_end|>" in second[0] and second[1] == "<think>\n\n</think>\n\nd<|im_end|>\n"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "yes", "rejected": "no"},
        {"prompt": turns("q"), "chosen": turns("q", "yes")[1:], "rejected": turns("q", "no")[1:]},
        {"chosen": turns("q", "yes"), "rejected": turns("q", "no")},
        {"prompt": "q", "chosen": turns("q", "yes"), "rejected": turns("q", "no")},
        {"conversations": turns("q"), "chosen": turns("q", "yes")[1], "rejected": turns("q", "no")[1]},
    ],
)
def test_every_layout_of_a_preference_gives_the_same_tokens(row):
    [pair] = PreferenceData().load(write("a.jsonl", lines([row])))
    assert texts(pair["chosen"]) == ("User:\nq\nAssistant:\nyes\0", "yes\0")
    assert texts(pair["rejected"]) == ("User:\nq\nAssistant:\nno\0", "no\0")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"chosen": turns("q", "yes"), "rejected": turns("other", "no")}, "must begin with the same prompt"),
        ({"chosen": "yes", "rejected": "no"}, "`prompt` is missing"),
        ({"prompt": "q", "completion": "yes"}, "`chosen` is missing"),
    ],
)
def test_a_faulty_preference_is_named_with_its_line(row, message):
    with pytest.raises(MemOptError, match=f"a.jsonl, line 1: .*{message}"):
        PreferenceData().load(write("a.jsonl", lines([row])))


def calling(name, **arguments):
    tool = {
        "type": "function",
        "function": {"name": name, "parameters": {"properties": {key: {"type": "string"} for key in arguments}}},
    }
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"messages": [*turns("Do it."), {"role": "assistant", "content": "", "tool_calls": [call]}], "tools": [tool]}


CALLS = [
    calling("weather", city="Oslo"),
    calling("alarm", at={"hour": 6}, day="2024-01-01"),
    calling("stop"),
    MESSAGES[1] | {"tools": None},
]
AS_JSON = datasets.Features(messages=datasets.List(datasets.Json()), tools=datasets.List(datasets.Json()))


@pytest.mark.parametrize("writer", ["pandas", "arrow", "datasets", "datasets with JSON"])
def test_tool_calls_give_the_same_tokens_from_parquet(writer):
    rows = [*CALLS, calling("weather", unit=None, city=1)] if "JSON" in writer else CALLS
    if writer == "pandas":
        pandas.DataFrame(rows).to_parquet("a.parquet")
    elif writer == "arrow":  # which takes a date for a time stamp
        pyarrow.parquet.write_table(pyarrow.json.read_json(write("a.jsonl", lines(rows))), "a.parquet")
    else:
        datasets.Dataset.from_list(rows, AS_JSON if "JSON" in writer else None).to_parquet("a.parquet")
    settings = {"chat_template": template("qwen2_5"), "sequence_length": 2000}
    expected = read(write("a.jsonl", lines(rows)), **settings)
    assert '"arguments": {"city": "Oslo"}' in expected[0][1] and read("a.parquet", **settings) == expected


@pytest.mark.parametrize(
    "spoken",
    [("Hi", "long " * 10**6), ("Hi", "Hello") * 20_000, ("Hi", "Hello", "long " * 10**6, "late")],
    ids=["answer", "turns", "question"],
)
def test_a_long_conversation_costs_what_is_kept_of_it(spoken, monkeypatch):
    data = ChatData(write("a.jsonl", lines([{"messages": turns(*spoken)}])), sequence_length=100)
    lengths = tokenized_lengths(data.tokenizer, monkeypatch)
    with pytest.warns(MemOptWarning, match="is cut to data.sequence_length=100"):
        [example] = data.load("a.jsonl")
    assert 0 < max(lengths) < 200_000 and len(lengths) < 100
    short = [text[:200] for text in spoken[:16]]
    assert [texts(example)] == read(write("b.jsonl", lines([{"messages": turns(*short)}])), sequence_length=100)


def test_an_answer_far_beyond_the_length_is_named():
    write("a.jsonl", lines([{"prompt": "long " * 10**5, "completion": "late"}]))
    with pytest.raises(MemOptError, match=r"line 1: the answer begins after over 16384 tokens.* Raise that, or"):
        read("a.jsonl")
