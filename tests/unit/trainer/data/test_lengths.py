"""Over-long rows are skipped from a prefix, and rows that fit keep their tokens."""

from os.path import commonprefix

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers
from transformers import PreTrainedTokenizerFast

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.data.examples import TooLongError
from slurmtune_trainer.data.formats.prompts import common_prefix
from slurmtune_trainer.data.tokenize.cache import tokenized
from slurmtune_trainer.data.tokenize.chat_template import ChatTemplate
from slurmtune_trainer.data.tokenize.lengths import check_length
from slurmtune_trainer.hub.model_files import ModelFiles
from slurmtune_trainer.tasks.base import task_for
from support.tiny import FORECAST, make_tokenizer, pair_rows, write_jsonl

HUGE = "Oslo Lima " * 200_000
CALL = {"name": "forecast", "arguments": {"city": HUGE}}
ROWS = {
    "messages": {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": HUGE}]},
    "sharegpt": {"conversations": [{"from": "human", "value": HUGE}, {"from": "gpt", "value": "No."}]},
    "many turns": {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "No."}] * 5000},
    "a call": {"query": "Rain?", "tools": [FORECAST], "answers": [CALL]},
    "a tool": {"query": "Rain?", "tools": [FORECAST | {"description": HUGE}], "answers": []},
    "alpaca": {"instruction": "Sort.", "input": HUGE, "output": "No."},
    "one word": {"prompt": "x" * len(HUGE), "completion": "No."},
    "spaces": {"prompt": "Hi" + " " * len(HUGE) + "!", "completion": "No."},
    "chosen": {"prompt": "Hi", "chosen": HUGE, "rejected": "No."},
    "rejected": {"prompt": "Hi", "chosen": "No.", "rejected": HUGE},
    "text": {"text": HUGE},
}


def tokens_with(row, folder, model, scoring_only=False, **fields):
    source = write_jsonl(folder / "rows.jsonl", [*pair_rows(30), row])
    recipe = Recipe(model={"source": str(model)}, datasets=[{"source": str(source)}], **fields)
    kind = task_for(recipe).row_kind
    return tokenized(recipe, kind, ModelFiles(model, model), folder, print, scoring_only=scoring_only)


def spy_on(monkeypatch, kind, method):
    """The lengths of the method's first arguments."""
    lengths, real = [], getattr(kind, method)

    def spy(self, text, *arguments, **options):
        lengths.append(len(text))
        return real(self, text, *arguments, **options)

    monkeypatch.setattr(kind, method, spy)
    return lengths


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ROWS),
        ("chosen", {"task": "dpo"}),
        ("rejected", {"task": "dpo"}),
        ("alpaca", {"scoring_only": True}),
    ],
)
def test_a_huge_row_is_skipped_and_never_tokenized_whole(tmp_path, monkeypatch, model, name, options):
    tokenized = spy_on(monkeypatch, PreTrainedTokenizerFast, "_encode_plus")
    rendered = spy_on(monkeypatch, ChatTemplate, "render")
    contents = tokens_with(ROWS[name], tmp_path, model, **options).contents
    ((cause, place),) = contents.first_skipped.items()
    assert (contents.summary.skipped_rows, place.endswith("line 31")) == (1, True)
    assert "longer than data.maxLength" in cause and "needs at least" in cause
    assert 5_000 < sum(tokenized) < 150_000
    assert sum(rendered) < 5_000


@pytest.mark.parametrize("options", [{"task": "pretrain"}, {"scoring_only": True}])
def test_text_that_is_divided_loses_no_token(tmp_path, model, options):
    text = HUGE[:150_000]
    summary = tokens_with({"text": text}, tmp_path, model, data={"holdoutRows": 0}, **options).summary
    assert summary.skipped_rows == 0
    assert summary.tokens > len(make_tokenizer().encode(text))


def test_a_row_of_exactly_max_length_is_kept_and_one_token_more_is_counted_exactly(tmp_path, model):
    row = {"messages": ROWS["many turns"]["messages"][:140]}
    length = tokens_with(row, tmp_path, model, data={"maxLength": 10_000}).contents.longest
    assert not tokens_with(row, tmp_path, model, data={"maxLength": length}).contents.skipped
    (cause,) = tokens_with(row, tmp_path, model, data={"maxLength": length - 1}).contents.skipped
    assert cause.endswith(f"needs {length})")


@pytest.mark.parametrize(
    "text",
    [
        "Hi" + " " * 250_000 + "<left>",
        "Hi" + " " * 99_995 + "<left>",
        "<right>" + "\n" * 250_000 + "Hi",
        "Hi" + "\0" * 250_000,
        ("<" + "=" * 998 + ">") * 250,
    ],
    ids=["absorbed from the right", "by a token that is cut", "from the left", "normalised away", "long tokens"],
)
def test_a_long_text_of_few_tokens_passes(text):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True), f"<{'=' * 998}>"])
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("\0", "")
    count = len(tokenizer.encode(text))
    assert count <= 250
    check_length(tokenizer, text, count)
    with pytest.raises(TooLongError):
        check_length(tokenizer, HUGE, count)


@given(st.sampled_from([0, 4094, 4096, 8191]), st.text("ab", max_size=4), st.text("ab", max_size=4))
def test_the_common_prefix_is_the_standard_librarys(shared, one, other):
    texts = ["a" * shared + one, "a" * shared + other]
    assert common_prefix(*texts) == commonprefix(texts)  # noqa: RUF071
