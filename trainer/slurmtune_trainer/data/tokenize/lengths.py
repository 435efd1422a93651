"""Rejects an over-long text from a prefix, since tokenizing takes about 200 bytes of memory per character."""

from transformers import PreTrainedTokenizerBase

from slurmtune_trainer.data.examples import TooLongError

# A cut changes only the tokens next to it, so a text has at least the tokens of any prefix, less this many.
CUT_MARGIN_TOKENS = 1024
_SHORTEST_PREFIX = 100_000
_CHARACTERS_PER_TOKEN = 6  # more than in usual text, so a text that fits is tokenized only once


def check_length(tokenizer: PreTrainedTokenizerBase, text: str, max_tokens: int | None) -> None:
    """Raises TooLongError for a text far over the limit. The caller still has to count one that passes."""
    if max_tokens is None:
        return
    size = max(_SHORTEST_PREFIX, _CHARACTERS_PER_TOKEN * (max_tokens + CUT_MARGIN_TOKENS))
    while size < len(text):
        check_prefix(tokenizer, text[:size], max_tokens)
        size *= 2


def check_prefix(tokenizer: PreTrainedTokenizerBase, prefix: str, max_tokens: int) -> None:
    """Raises TooLongError if no text that starts with `prefix` can fit."""
    # An lstrip token absorbs any amount of white space before it, and the cut may have left it out or split it.
    if any(token.lstrip for token in tokenizer.added_tokens_decoder.values()):
        prefix = "".join(prefix.rsplit(maxsplit=1)[:1])
    at_least = len(tokenizer.encode(prefix, add_special_tokens=False, verbose=False)) - CUT_MARGIN_TOKENS
    if at_least > max_tokens:
        raise TooLongError(at_least)
