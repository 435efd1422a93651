"""Rows for a task that samples its own answers."""

import pytest

from slurmtune_api.recipe import Recipe, Reward
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.prompting import Prompting
from slurmtune_trainer.data.store import TokenizedData, shown_row
from slurmtune_trainer.data.tokenize.cache import tokenized
from slurmtune_trainer.hub.model_files import ModelFiles
from slurmtune_trainer.metrics.graders.columns_read import prompting_for
from slurmtune_trainer.training.validation import TrainingRows
from support.tiny import write_jsonl

ASKED, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
TOOLS = [{"name": "look", "description": "Looks.", "parameters": {}}]
CALLS = [{"name": "look", "arguments": {}}]
ANY = Prompting()


@pytest.fixture
def tokens_of(tmp_path, model):
    def make(rows, prompting=ANY, dataset=None, scoring_only=False, **data):
        dataset = {"source": str(write_jsonl(tmp_path / "d.jsonl", rows))} | (dataset or {})
        recipe = Recipe(model={"source": str(model)}, datasets=[dataset], data={"holdoutRows": 0} | data)
        files = ModelFiles(model, model)
        return tokenized(
            recipe, "conversations", files, tmp_path, print, scoring_only=scoring_only, prompting=prompting
        )

    return make


@pytest.mark.parametrize(
    ("answered", "bare", "dataset"),
    [
        ({"messages": [ASKED, ANSWER]}, [{"messages": [ASKED]}, {"messages": [ASKED, ANSWER | {"weight": 0}]}], {}),
        ({"messages": [ASKED, ANSWER, ASKED, ANSWER]}, [{"messages": [ASKED, ANSWER, ASKED]}], {}),
        ({"question": "Why?", "answer": "So."}, [{"prompt": "Why?"}, {"text": "Why?"}, {"prompt": [ASKED]}], {}),
        ({"instruction": "Why?", "output": "So."}, [{"instruction": "Why?"}], {"format": "alpaca"}),
        (
            {"query": "Why?", "tools": TOOLS, "answers": CALLS},
            [{"query": "Why?", "tools": TOOLS}, {"query": "Why?", "tools": TOOLS, "answers": ""}],
            {"format": "xlam"},
        ),
        (
            {"prompt": "Why?", "chosen": "So.", "rejected": "No."},
            [{"prompt": "Why?"}, {"prompt": "Why?", "chosen": "", "rejected": None}],
            {"format": "preference"},
        ),
        ({"Q": "Why?", "A": "So."}, [{"Q": "Why?"}], {"columns": {"prompt": "Q", "completion": "A"}}),
        ({"Q": "Why", "A": "So"}, [{"Q": "Why"}], {"template": {"prompt": "{Q}?", "completion": "{A}."}}),
        ({"prompt": "Why?", "completion": "So."}, [{"prompt": "Why?", "completion": "No.", "label": False}], {}),
    ],
)
def test_a_row_gives_the_same_prompt_with_and_without_its_answer(tokens_of, answered, bare, dataset):
    rows = [*bare, answered]
    tokens = tokens_of(rows, dataset=dataset)
    *without, full = map(tokens.row, range(len(rows)))
    assert full.question.reference
    assert full.sequences[-1].tokens[: len(full.prompt)] == full.prompt
    assert full.prompt == tokens.tokenizer(False).encode(full.question.prompt, add_special_tokens=False)
    for row in without:
        assert (row.prompt, row.sequences, row.question.reference, row.question.answer) == (full.prompt, [], "", "")
    assert [tokens.item(index) for index in range(len(rows))] == rows
    assert (tokens.summary.tokens, tokens.sizes.longest_prompt) == (len(rows) * len(full.prompt), len(full.prompt))


def test_items_are_there_for_validation_and_in_a_staged_copy(tokens_of, tmp_path):
    trained = tokens_of([{"prompt": f"Count to {number}.", "id": number} for number in range(600)])
    validation = tokens_of([{"prompt": "Why?", "id": "v"}], scoring_only=True)
    (copy := tmp_path / "copy").write_bytes((trained.folder / "rows.arrow").read_bytes())
    rows = TrainingRows(TokenizedData(trained.folder, copy), validation)
    assert [rows.item(index)["id"] for index in (599, 3, *rows.held_out)] == [599, 3, "v"]
    assert "Count to 599." in shown_row(trained, trained.tokenizer(False), 599)


@pytest.mark.parametrize(
    ("row", "dataset", "said"),
    [
        ({"question": "Who?", "passage": "A long story about somebody."}, {}, "would leave out passage"),
        ({"prompt": "Why?", "ground_truth": "So."}, {}, "would leave out ground_truth"),
        ({"problem": "Why?", "answer": "1", "solution": "So, 1."}, {}, "could each be the"),
        ({"Q": "Why?", "A": "So."}, {"columns": {"prompt": "Q", "completion": "B"}}, "columns names B"),
        ({"Q": "Why?", "Answer": "So."}, {"template": {"prompt": "{Q}", "completion": "{Answr}"}}, "Write {Answer}"),
        ({"Q": "", "A": "So."}, {"template": {"system": "Be brief.", "prompt": "{Q}"}}, "template.prompt are empty"),
        ({"system": "Be brief.", "prompt": ""}, {}, "its prompt is empty"),
        ({"text": "A story."}, {"format": "text"}, "plain text, with no prompt"),
        ({"topic": "Rain", "mood": "Sad"}, {}, "Say what the prompt is"),
    ],
)
def test_nothing_is_left_out_in_silence(tokens_of, row, dataset, said):
    with pytest.raises(InputError, match=said):
        tokens_of([row], dataset=dataset)


def test_a_column_that_a_reward_reads_is_used(tokens_of):
    code = "def grade(sample, item):\n    return float(item['label'] == item.get('passage'))"
    rewards = [
        Reward(name="a", type="python", source=code),
        Reward(name="b", type="number", reference="answer"),
        Reward(name="c", type="exact", reference="reward_model.ground_truth"),
        Reward(
            name="d", type="judge", url="http://localhost", model="m", prompt="Is {answer} as {{item.rubric}} says?"
        ),
    ]
    row = {"problem": "Why?", "answer": "1", "solution": "So, 1.", "label": False, "passage": "A long story.", "id": 7}
    row |= {"reward_model": {"ground_truth": "1"}, "rubric": "Short"}
    tokens = tokens_of([row], prompting_for(rewards))
    assert (tokens.row(0).question.answer, tokens.sizes.warnings) == ("So, 1.", ["d.jsonl: fields left out: id."])


def test_the_digest_has_the_columns_that_rewards_can_read(tokens_of):
    def changes(prompting, column):
        row = {"prompt": "Why?", "target": 1, "id": 1}
        digests = [tokens_of([one], prompting).contents.digest for one in (row, row | {column: 2})]
        return digests[0] != digests[1]

    named = Prompting(columns=frozenset({"target"}))
    code = Prompting(columns=named.columns, reads_any_column=True)
    assert (changes(named, "target"), changes(named, "id"), changes(code, "id")) == (True, False, True)


def test_a_long_answer_keeps_its_row_and_a_prompt_with_no_room_does_not(tokens_of):
    rows = [{"prompt": "Why?", "completion": "So. " * count} for count in (1, 300, 60_000)] + [{"prompt": "Why? " * 90}]
    for limits, cause in (({"maxLength": 80}, "longer than data.maxLength"), ({}, "no room for an answer")):
        tokens = tokens_of(rows, Prompting(context=None if limits else 80), maxSkipped=0.5, **limits)
        assert [bool(tokens.row(index).sequences) for index in range(3)] == [True, False, False]
        assert tokens.row(1).question.answer == rows[1]["completion"]
        assert [cause in one for one in tokens.contents.skipped] == [True]
        assert tokens.sizes.warnings[0].startswith("2 rows are over 80 tokens with their answers.")
