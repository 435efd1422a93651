"""What prepare finds out about rewards, and how they are scored."""

import json

import pytest

from slurmtune_api.recipe import BaseModelSpec
from slurmtune_api.run import RunSpec
from slurmtune_trainer.core.errors import InputError
from support.chat_server import chat_server, says
from support.stages import Stages
from support.tiny import write_jsonl, xlam_rows

pytestmark = pytest.mark.slow
SUMS = [{"prompt": f"What is {number} and 1?", "answer": str(number + 1)} for number in range(10)]
PROMPTS = [{"prompt": row["prompt"], "most": 9} for row in SUMS]
NUMBER, FORM = {"name": "right", "type": "number"}, {"name": "form", "type": "regex", "pattern": r"^\d+$"}


def code(value, name="mine"):
    source = f"def grade(sample, item):\n    text = sample['output_text']\n    return float({value})\n"
    return {"name": name, "type": "python", "source": source}


@pytest.fixture
def run_of(tmp_path, model, cache):
    def make(rewards, rows=SUMS, evaluation=None, validation=None, **data):
        data |= {"validation": [{"source": str(write_jsonl(tmp_path / "v.jsonl", validation))}]} if validation else {}
        fields = {"task": "rft", "rft": {"rewards": rewards, "maxNewTokens": 6}, "data": data}
        source = write_jsonl(tmp_path / "d.jsonl", rows)
        spec = RunSpec(model={"source": "/m"}, datasets=[{"source": "/d"}], evaluation=evaluation or {}, **fields)
        job = {"cache": str(cache), "evaluation": spec.scoring}
        return Stages(tmp_path, model, source, job, training={"maxSteps": 2}, **fields)

    return make


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize(
    ("rewards", "rows", "said"),
    [
        ([code("1")], SUMS, "own answer 100%, another row's 100% and an empty one 100%"),
        ([code("text != item['answer']")], SUMS, "own answer 0%, another row's 100%"),
        ([code("1 / (1 + len(text))"), FORM | {"pattern": "^x"}], SUMS, "No reward marks a reference higher"),
        ([NUMBER], PROMPTS, "no row has an answer to compare with"),
        ([FORM, NUMBER | {"reference": "answr"}], SUMS, "no row has the column 'answr'"),
        ([code("len(text) < item['least']")], PROMPTS, "on an empty answer, its code raised KeyError"),
        ([code("len(text)")], PROMPTS, "on a wrong answer, its code returned more than 1"),
        ([code("int(text or 0) == int(item['answer'])")], SUMS, "on a wrong answer, its code raised ValueError"),
    ],
)
def test_rewards_that_could_teach_nothing_are_refused_with_no_row_held_out(run_of, rewards, rows, said):
    with pytest.raises(InputError, match=said):
        run_of(rewards, rows, holdoutRows=0).run("prepare")


@pytest.mark.parametrize(
    ("rewards", "rows", "warned"),
    [
        ([code("1 / (1 + len(text))"), NUMBER], SUMS, None),
        ([NUMBER | {"extract": "<b>(.*)</b>"}], SUMS, None),
        ([NUMBER | {"reference": "sum"}], [{"prompt": row["prompt"], "sum": row["answer"]} for row in SUMS], None),
        ([code("text == '<answer>' + item['answer'] + '</answer>'")], SUMS, None),
        ([{"name": "calls", "type": "calls"}], xlam_rows(8), "100% of the references are longer than rft.maxNewTokens"),
        ([FORM], SUMS, "so only the form is learned"),
        ([NUMBER], [*SUMS, {"prompt": "Why?"}], "No reward applies to 1 of the 11 training rows"),
    ],
)
def test_one_reward_that_tells_is_enough(run_of, rewards, rows, warned):
    warnings = run_of(rewards, rows, holdoutRows=0).run("prepare").warnings
    assert [warned in warning for warning in warnings] == [True] if warned else warnings == []


def test_scored_rows_that_an_earlier_run_of_the_line_trained_on_get_a_warning(tmp_path, model, run_of, cache):
    rows = write_jsonl(tmp_path / "sums.jsonl", SUMS)
    first = Stages(tmp_path / "first", model, rows, {"cache": str(cache)}, data={"holdoutRows": 2})
    first.train()

    def warnings(held_out):
        stages = run_of([NUMBER], holdoutRows=held_out)
        stages.recipe.model = BaseModelSpec(from_run="first")
        return stages.run("prepare", parent=str(first.workspace.results)).warnings

    assert warnings(2) == []
    assert warnings(5)[0].startswith("3 of the 5 scored rows share their prompt with a training row of directory")


def test_a_judge_that_likes_everything_is_refused(run_of):
    with chat_server() as server, pytest.raises(InputError, match="judge gives a row's own answer 100%"):
        server.answer = lambda _: says(content="Score: 1")
        run_of([{"name": "judge", "type": "judge", "url": server.url, "model": "kind"}]).run("prepare")
    assert len(server.requests) < 30


def test_rewards_are_tried_on_the_rows_to_validate_and_to_gate_on(run_of):
    with pytest.raises(InputError, match="No reward applies to the 10 rows to validate on"):
        run_of([NUMBER], validation=PROMPTS).run("prepare")
    with pytest.raises(InputError, match="KeyError"):
        run_of([code("len(text) < item['most']")], PROMPTS, validation=SUMS).run("prepare")
    with pytest.raises(InputError, match="The gate's loss needs a reference"):
        run_of([FORM], PROMPTS, {"gate": [{"metric": "loss", "max": 1}]}).run("prepare")


@pytest.mark.parametrize("answered", [0, 2])
def test_only_rows_with_references_count_in_the_built_in_scores(run_of, answered):
    rows = [row | {"most": 9} for row in SUMS[:answered]] + [{"prompt": "Why?", "most": 9}]
    evaluation = {"graders": [FORM], "gate": [{"metric": "mine", "min": 0}]}
    stages = run_of([code("len(text) % item['most'] / 9")], PROMPTS, evaluation, validation=rows)
    scores, results = stages.finish().scores, stages.workspace.results
    assert (scores.headline_metric, list(scores.tuned.graders)) == ("mine", ["mine", "form"])
    assert (scores.rows, scores.samples["mine"], scores.base.capped_answers) == (len(rows),) * 3
    assert [scores.samples.get(name, 0) for name in ("loss", "accuracy", "exactMatch")] == [answered] * 3
    assert (scores.tuned.loss is None) == (not answered)
    lines = list(map(json.loads, (results / "answers.jsonl").read_text().splitlines()))
    assert sum("reference" in line for line in lines) == sum("right" in line["tuned"] for line in lines) == answered
    for page in (results / "report.html", stages.result / "README.md"):
        assert "Grader mine" in page.read_text()
        assert ("Token accuracy" in page.read_text()) == bool(answered)
