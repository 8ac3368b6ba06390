"""Megatron pads the vocabulary to a multiple of `make_vocab_size_divisible_by` for each tensor-parallel rank."""

from collections.abc import Mapping

from lightning_memopt.checkpoint.bundles import Bundle
from lightning_memopt.checkpoint.megatron import names
from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.checkpoint.megatron.rows import resized
from lightning_memopt.errors import CheckpointError

UNKNOWN_SIZE = (
    "The checkpoint does not record the tokenizer's size, so its vocabulary keeps any padding. "
    "Give it with --arg vocab_size=N, or megatron_args={'vocab_size': N}."
)

_MAX_MULTIPLE = 1 << 16


def rows_of(model: Mapping[str, Bundle]) -> int | None:
    return next((bundle.weight.shape[0] for name, bundle in model.items() if names.EMBEDDING.fullmatch(name)), None)


def with_rows(model: Mapping[str, Bundle], rows: int) -> dict[str, Bundle]:
    saved = rows_of(model)
    return dict(model) | {
        name: bundle.map(lambda tensor: resized(tensor, rows))
        for name, bundle in model.items()
        if names.VOCABULARY.fullmatch(name)
        and bundle.weight.shape[0] == saved  # a reward model's head is no vocabulary
    }


def padded_size(tokens: int, args: Args, tp: int) -> int:
    if (multiple := args.size("make_vocab_size_divisible_by", 128)) > _MAX_MULTIPLE:
        raise CheckpointError(f"make_vocab_size_divisible_by={multiple} is more than any vocabulary needs.")
    return tokens + -tokens % (multiple * tp)


def unpadded(model: Mapping[str, Bundle], args: Args, *, size_is_given: bool) -> tuple[dict[str, Bundle], Args]:
    """Afterwards `vocab_size` is None unless the padding is gone."""
    rows = rows_of(model)
    if rows is None or args.get("vocab_size") is None:
        return dict(model), args
    tokens = args.size("vocab_size")
    if size_is_given and tokens > rows:
        raise CheckpointError(f"it has embeddings for {rows} tokens, so the vocabulary cannot have {tokens}.")
    # Most tokenizers ignore the argument, so it may be stale. The null tokenizer of some releases adds a token to it.
    explains_rows = tokens <= rows <= padded_size(tokens, args, args.size("tensor_model_parallel_size", 1))
    may_be_one_short = args.get("tokenizer_type") == "NullTokenizer" and tokens < rows
    if not size_is_given and (may_be_one_short or not explains_rows):
        return dict(model), Args(args, vocab_size=None)
    return with_rows(model, tokens), Args(args, padded_vocab_size=tokens)
