"""Turns a conversation into tokens by the tokenizer's chat template, and finds the assistant's among them."""

from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jinja2

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint.paths import local_path
from lightning_memopt.recipes.conversations import Conversation, Message
from lightning_memopt.recipes.files import decoded
from lightning_memopt.recipes.tokenizer import enough_for

Note = Callable[[str], None]  # takes what happened to a row, for a warning that counts such rows

_PLAIN = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_OTHER_ANSWER = {"role": "assistant", "content": "\ue000"}  # a character that begins no real one
_COUNTED = 1 << 14  # tokens, at least, so that an error can say what length a row needs
_FEW_ANSWERS = 8


def set_template(tokenizer: Any, template: str | None) -> None:
    """`template` is "plain", a file of Jinja, or None for the tokenizer's own."""
    if template is not None:
        tokenizer.chat_template = _PLAIN if template == "plain" else "".join(decoded(local_path(template)))
    if not tokenizer.chat_template:
        raise MemOptError(
            f"The tokenizer of {tokenizer.name_or_path} has no chat template. Start from an instruction-tuned model, "
            "or set `data.chat_template` to plain or to a file of Jinja."
        )


@dataclass
class Tokenized:
    """Holds one sequence, and which of its tokens have a loss."""

    tokens: list[int]
    is_learned: list[bool]
    is_whole: bool


def tokenize(tokenizer: Any, conversation: Conversation, length: int, note: Note) -> list[Tokenized]:
    """An answer is what the template adds to its prompt, so the template needs no `{% generation %}` marks.

    Most templates give one sequence. Some write a turn otherwise once more follow, as Qwen3's drops its reasoning. Such
    a turn gets a sequence of its own, in which it stands as the model would have to produce it.
    What lies far beyond `length` tokens is left out.
    """
    most = max(2 * length, _COUNTED)

    def rendered(messages: list[Message], *, is_prompt: bool = False) -> str:
        try:
            return tokenizer.apply_chat_template(
                messages, tools=conversation.tools, add_generation_prompt=is_prompt, tokenize=False
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise MemOptError(f"the chat template fails on this conversation: {error}") from error

    def encoded(text: str) -> list[int]:
        return tokenizer.encode(enough_for(most, text, tokenizer), add_special_tokens=False, verbose=False)[:most]

    def start_of(index: int) -> int:
        return len(encoded(rendered(conversation.messages[:index], is_prompt=True)))

    answers = conversation.answers
    if len(answers) > _FEW_ANSWERS:  # each is rendered with all before it
        answers = answers[: bisect(answers, 2 * length - 1, key=start_of) + 1]
    sequences: list[Tokenized] = []
    for index in reversed(answers):
        earlier, answer = conversation.messages[:index], conversation.messages[index]
        prompt, text = rendered(earlier, is_prompt=True), rendered([*earlier, answer])
        if answer.get("tool_calls") and text == rendered(
            [*earlier, {"role": "assistant", "content": answer["content"]}]
        ):
            raise MemOptError(f"message {index + 1} has `tool_calls`, which the chat template leaves out.")
        if not text.startswith(prompt):  # so the answer begins where another would differ from it
            prompt = rendered([*earlier, _OTHER_ANSWER])
        tokens = encoded(text)
        start = max(1, _shared_length(encoded(prompt), tokens))
        if len(tokens) <= start < most:
            raise MemOptError(f"the chat template leaves out the assistant's message {index + 1}.")
        ends_with_answer = (content := answer["content"].strip()) and text.rstrip().endswith(content)
        if not sequences and ends_with_answer and not content.endswith(tuple(tokenizer.all_special_tokens)):
            note("written by the chat template with nothing after the answer, so the model will not learn to stop")
        if not sequences or sequences[0].tokens[: len(tokens)] != tokens:
            sequences.insert(0, Tokenized(tokens, [False] * len(tokens), is_whole=len(tokens) < most))
        sequences[0].is_learned[start : len(tokens)] = [True] * (len(tokens) - start)
    if len(sequences) > 1:
        note("learned as several sequences, since the chat template writes a turn otherwise once more follow")
    return sequences


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
