"""Conversations and preference pairs from the rows of a table, in whichever of the usual layouts a row has."""

import json
import re
from dataclasses import dataclass
from typing import Any

from lightning_memopt import MemOptError
from lightning_memopt.recipes.json_rows import parsed
from lightning_memopt.recipes.tables import as_text, plain_name

Message = dict[str, Any]
Record = dict[str, Any]

CHAT_COLUMNS = ("messages", "conversations", "instruction", "output", "prompt", "completion")
PREFERENCE_COLUMNS = ("chosen", "rejected", "prompt", "question", "instruction", "conversations", "messages")
OTHER_COLUMNS = ("system", "input", "history", "tools")

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", "developer")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"},
}
_LIST_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")  # as in a CSV file


@dataclass(frozen=True)
class Conversation:
    """Holds messages as chat templates take them, and the positions of those that are to be learned."""

    messages: list[Message]
    answers: list[int]
    tools: list[Any] | None = None

    @property
    def question(self) -> str:
        """Is the start of what the user said last before the first answer."""
        earlier = reversed(self.messages[: self.answers[0]])
        return next((message["content"] for message in earlier if message["role"] == "user"), "")[:1000]


def conversation_of(record: Record) -> Conversation:
    """Takes a row whose keys are the columns that it fills."""
    for name in ("messages", "conversations"):
        if name in record:
            return _conversation(record, _messages(record[name], name), 0)
    name = "output" if "instruction" in record or ("output" in record and "completion" not in record) else "completion"
    prompt = _prompt(record, ["instruction" if name == "output" else "prompt"])
    return _conversation(record, prompt + _turns(record, name, "assistant"), len(prompt))


def preference_of(record: Record) -> tuple[Conversation, Conversation]:
    """Returns the chosen and the rejected conversation. Each side may repeat the prompt, or hold only the answer."""
    chosen, rejected = (_turns(record, name, "assistant") for name in ("chosen", "rejected"))
    if chosen[0]["role"] == "assistant" or rejected[0]["role"] == "assistant":
        prompt = _prompt(record, PREFERENCE_COLUMNS[2:])
        chosen, rejected = (prompt + side if side[0]["role"] == "assistant" else side for side in (chosen, rejected))
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    shared = next((n for n, (one, other) in enumerate(pairs) if one != other), min(len(chosen), len(rejected)) - 1)
    if not shared or {chosen[shared]["role"], rejected[shared]["role"]} != {"assistant"}:
        raise MemOptError("`chosen` and `rejected` must begin with the same prompt, and then differ in an answer.")
    return _conversation(record, chosen, shared), _conversation(record, rejected, shared)


def _conversation(record: Record, messages: list[Message], first_answer: int) -> Conversation:
    if "system" in record and messages[0]["role"] != "system":
        messages, first_answer = _turns(record, "system", "system") + messages, first_answer + 1
    answers = [
        index
        for index, message in enumerate(messages)
        if index >= first_answer and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not answers:
        raise MemOptError("the conversation has no turn of the assistant, so there is nothing to learn from it.")
    answers = [index for index in answers if index]  # an opening greeting has no prompt to follow from
    if not answers:
        raise MemOptError("the assistant's only turn comes first, so it answers nothing.")
    return Conversation(messages, answers, _list(record.get("tools", []), "tools") or None)


def _prompt(record: Record, names: Any) -> list[Message]:
    name = next((name for name in names if name in record), names[0])
    turns = _turns(record, name, "user")
    if name == "instruction" and "input" in record:
        turns[-1]["content"] += "\n\n" + as_text(record["input"], "`input`")
    history = _list(record.get("history", []), "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise MemOptError('`history` must be a list of pairs, such as [["question", "answer"]].')
    earlier = [
        {"role": role, "content": as_text(text, "`history`")}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return earlier + turns


def _turns(record: Record, name: str, role: str) -> list[Message]:
    """Reads a column that holds messages, or else the text of one turn of `role`."""
    if (value := record.get(name)) is None:
        raise MemOptError(f"`{name}` is missing or empty. Fill it in, or remove the row.")
    if isinstance(value, list | dict) or _LIST_AS_TEXT.match(str(value)):
        return _messages([value] if isinstance(value, dict) else value, name)
    return [{"role": role, "content": as_text(value, f"`{name}`")}]


def _list(value: Any, name: str) -> list[Any]:
    try:
        value = parsed(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise MemOptError(
            f"`{name}` must be a list, or one written as JSON with double quotes ({error.msg}: character {error.pos})."
        ) from error
    if not isinstance(value, list):
        raise MemOptError(f"`{name}` is a {type(value).__name__}, and must be a list.")
    return value


def _messages(value: Any, name: str) -> list[Message]:
    if not (items := _list(value, name)):
        raise MemOptError(f"`{name}` has no messages.")
    return [_message(item, f"message {number} of `{name}`") for number, item in enumerate(items, 1)]


def _message(item: Any, what: str) -> Message:
    fields = {plain_name(key): value for key, value in item.items()} if isinstance(item, dict) else {}
    fields = {key: value for key, value in fields.items() if value is not None}  # a table gives all the same keys
    if (written := fields.pop("role", None) or fields.pop("from", None)) is None:
        raise MemOptError(f'{what} has no role. It must be like {{"role": "user", "content": "..."}}.')
    if (role := _ROLES.get(plain_name(str(written)))) is None:
        raise MemOptError(f"{what} has the unknown role {written!r}. The roles are {', '.join(_ROLES)}.")
    content = _content(fields.pop("content" if "content" in fields else "value", None), what)
    if role in ("user", "assistant") and not content.strip() and not fields.get("tool_calls"):
        raise MemOptError(f"{what} has no content. Fill it in, or remove the row.")
    return fields | {"role": role, "content": content}


def _content(value: Any, what: str) -> str:
    if not isinstance(value, list):
        return as_text(value, f"the content of {what}")
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        raise MemOptError(f"{what} has a part that is not text. Images and sound are not read.")
    return "".join(as_text(part.get("text"), f"a part of {what}") for part in value)
