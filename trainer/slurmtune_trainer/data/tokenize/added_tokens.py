"""model.addTokens in the tokenizer. modeling/vocabulary.py gives them their embeddings."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

from slurmtune_trainer.core.errors import InputError


def add_tokens(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str]) -> None:
    """As ordinary tokens: servers strip special ones from an answer."""
    if not tokens:
        return
    known, first_at = tokenizer.get_vocab(), dict[str, int]()
    special = [one.content for one in tokenizer.added_tokens_decoder.values() if one.special and one.content.strip()]
    for index, token in enumerate(tokens):
        pieces = tokenizer.encode(token, add_special_tokens=False)
        if not token.strip():
            raise _refusal(index, token, "is empty or only white space. Leave it out")
        if first_at.setdefault(token, index) != index:
            raise _refusal(index, token, f"is also at [{first_at[token]}]. List it once")
        if token in known or (len(pieces) == 1 and tokenizer.decode(pieces) == token):
            raise _refusal(index, token, "is a token already, of the model or from an earlier run. Leave it out")
        if inside := next((one for one in special if one in token), None):
            raise _refusal(index, token, f"holds the special token {inside}, and would hide it. Take that part out")
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens])
    for index, token in enumerate(tokens):
        # A byte-level decoder takes letters such as é for raw bytes, if the token has no other kind.
        if (written := str(tokenizer.decode(tokenizer.convert_tokens_to_ids([token])))).strip() != token.strip():
            raise _refusal(index, token, f"would come out of this tokenizer as {written!r}. Spell it in ASCII")


def make_special(tokenizer: PreTrainedTokenizerBase, token: str) -> None:
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=True)], special_tokens=True)


def pieces_of(tokenizer: Any, ids: Collection[int]) -> dict[int, list[int]]:
    """The tokens that spelled each of these before it was added. Empty for an id that is no added token."""
    settings, new = json.loads(tokenizer.backend_tokenizer.to_str()), set(ids)
    texts = {one["id"]: one["content"] for one in settings["added_tokens"]}
    kept = [one for one in settings["added_tokens"] if one["id"] not in new]
    before = Tokenizer.from_str(json.dumps(settings | {"added_tokens": kept, "padding": None, "truncation": None}))
    return {one: before.encode(texts.get(one, ""), add_special_tokens=False).ids for one in ids}


def _refusal(index: int, token: str, fault: str) -> InputError:
    return InputError("InvalidModel", f"model.addTokens[{index}], {token!r}, {fault}.")
