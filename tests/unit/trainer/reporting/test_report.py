import html
import json
import os
import random
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import slurmtune_trainer
from slurmtune_api.evaluation import GateRule
from slurmtune_api.graders import Grader
from slurmtune_trainer.core.records import Attempt, LossHistory
from slurmtune_trainer.metrics.records import SourceRow
from slurmtune_trainer.reporting.confusion import confusion_matrix
from slurmtune_trainer.reporting.curves import MAX_POINTS, training_curves
from slurmtune_trainer.reporting.report import render_report
from slurmtune_trainer.reporting.sample_answers import marked_pairs
from support.browser import in_browser
from support.report_data import (
    TICKETS,
    answers,
    as_first_released,
    call_answers,
    contents,
    fullest,
    label_answers,
    long_answers,
    outcomes,
    recipe,
    report_data,
    scored,
    trained,
)

HOSTILE = "</pre></title></style>\"'><script>document.title='ran'</script><img src=x><marquee>{{ 7 * 7 }}&amp;"


def sections(run):
    """The words of each."""
    found = re.findall(r'<section id="(\w+)"(.*?</section>)', render_report(run), re.DOTALL)
    return {name: " ".join(html.unescape(re.sub("^[^>]*>|<[^>]*>", " ", text)).split()) for name, text in found}


def words(section, **changes):
    return sections(report_data(**changes)).get(section)


def groups(run):
    return re.findall(r"<h3>([\w ]+) <small>([\d of]+)</small></h3>", render_report(run))


@pytest.fixture(scope="module")
def full():
    return fullest()


def test_in_a_browser_hostile_text_stays_text_and_fits_a_phone(tmp_path):
    text = HOSTILE + "w" * 300
    spec = recipe(
        model={"source": f"/{text}", "chatTemplateKwargs": {text: text}},
        datasets=[{"source": f"/{text}", "columns": {text: HOSTILE}}],
        lora={"targets": [HOSTILE], "overrides": {text: text}},
    )
    pairs = [answers(text, text, text, text, capped=True)]
    for name, count in [("few", 3), ("n" * 40, 13)]:
        pairs += label_answers([f"{HOSTILE}{n}wwwwwwww" for n in range(count)], name, fixed=20, wrong=19)
    run = scored(
        pairs,
        {"g" * 40: [(0, 0.5), *[(1, text)] * 39, *[(1, 1)] * 39]},
        {"b" * 40: outcomes(fixed=9)},
        **dict.fromkeys(["name", "fingerprint", "base_model"], text),
        recipe=spec,
        graders=[Grader(name="g" * 40, type="regex", pattern=text, extract=text, reference=HOSTILE)],
        asked=[SourceRow(location=text, row={HOSTILE: text})] * len(pairs),
        gate=[GateRule(metric="g" * 40, dataset="n" * 40, better=True)],
        warnings=[text],
        contents=contents(
            first_row=f"{text}⟦{text}⟧", warnings=[text * 2], skipped={text: 1}, first_skipped={text: text}
        ),
    )
    run.benchmarks["b" * 40].metric = text
    assert all(confusion_matrix(run, name) for name in run.scores.datasets)
    seen = in_browser(render_report(run), tmp_path)
    assert seen["title"] == f"{text} · slurmtune report"
    assert not {"script", "img", "marquee"} & set(seen["tags"])
    assert seen["answers"][:3] == [text] * 3
    assert (seen["overflow"], seen["requests"]) == (0, 0)
    assert seen["curve"] > 200


def test_the_headline_comes_first_and_its_verdict_is_paired():
    run = scored(label_answers(fixed=14, wrong=66, right=120))
    assert run.scores.tuned.intervals["exactMatch"][0] < run.scores.base.intervals["exactMatch"][1]
    page = sections(run)
    assert next(iter(page)) == "headline"
    assert page["headline"].startswith("The tuned model is better Exact match on 200 prompts 60.0% → 67.0%")
    assert "Of 200 answers, tuning fixed 14 and broke none. It left 66 wrong." in page["headline"]
    assert "The change is +7.0 points (95% confidence interval +4.2 to +11.4), which chance is un" in page["headline"]
    assert "The smallest gain that this sample could show is 3.0 points." in page["headline"]
    assert "Always giving the commonest label scores 33.5%." in page["headline"]


@pytest.mark.parametrize(
    ("counts", "title", "phrase"),
    [
        ({"fixed": 5, "broken": 3, "right": 40}, "No clear difference", "which may be chance"),
        ({"fixed": 3}, "No clear difference", "This sample is too small"),
        ({"broken": 12, "right": 40}, "The tuned model is worse", "fixed none and broke 12"),
        ({"fixed": 10, "wrong": 20}, "Better than the base model, but no better than", "does not beat that"),
        ({"fixed": 13, "wrong": 17}, "The tuned model is better", "lead over that may be chance"),
    ],
)
def test_the_headline_claims_no_more_than_the_answers_show(counts, title, phrase):
    headline = sections(scored(label_answers(**counts)))["headline"]
    assert headline.startswith(title)
    assert phrase in headline
    assert ("raise data.holdoutRows" in headline) == title.startswith("No clear")


def test_token_accuracy_is_not_passed_off_as_right_answers():
    run = scored(long_answers())
    headline = sections(run)["headline"]
    assert headline.startswith("The tuned model predicts the scored text better Token accuracy on 12 rows")
    assert "no share of right answers" in headline and "A grader in evaluation.graders" in headline
    assert groups(run) == [("Samples", "10 of 12")]


@pytest.mark.parametrize("seed", range(3))
def test_fixed_and_broken_answers_add_up_to_the_headlines_change(seed):
    """Calls and texts are mixed, and each metric counts only its own."""
    noise = random.Random(seed)
    calls, labels = ({name: noise.randrange(1, 30) for name in ("fixed", "broken", "wrong")} for _ in range(2))
    pairs = call_answers(**calls) + label_answers(**labels)
    marks = [tuple(noise.choice([0, 1, 1, None, "it failed"]) for _ in pair) for pair in pairs]
    for run in (scored(pairs), scored(pairs, {"mine": marks})):
        gains = [pair.gain for pair in marked_pairs(run) if pair.gain is not None]
        change = run.scores.changes[run.scores.headline_metric]
        assert sum(gains) / len(gains) == pytest.approx(change.difference, abs=1e-4)
        assert f"Of {len(gains)} answers, tuning fixed {gains.count(1)} and broke {gains.count(-1)}." in render_report(
            run
        )


def test_the_first_grader_leads_and_chooses_the_answers():
    marks = [
        (0.5, 0.75),
        (0, 1),
        (1, 0.25),
        (0.5, 0.5),
        (1, "the judge is down"),
        ("the judge is down",) * 2,
        (1, None),
    ]
    run = scored(long_answers(7), {"helpful": marks, "brief": [(0, 1)] * 7})
    page = sections(run)
    assert page["headline"].startswith("The grader failed too often to tell Grader helpful on 4 prompts")
    assert "Of 4 answers, tuning raised the mark of 2 and lowered that of 1." in page["headline"]
    assert "The grader failed on 1 answer of the base model and 2 of the tuned one" in page["headline"]
    assert "(base 1, tuned 2): the judge is down (3)." in page["scores"]
    assert [title for title, _ in groups(run)] == [
        *("Marked higher", "Marked lower", "Marked the same", "The grader failed", "Not counted in the headline")
    ]
    assert re.findall(r"test.jsonl, line (\d)", page["answers"])[:3] == ["2", "1", "3"]
    assert "Tuned mark 0.75 Parcel 0 comes today. brief 1" in page["answers"]


def test_a_grader_that_marked_nothing_is_shown_with_its_cause():
    page = sections(scored(label_answers(fixed=9), {"judge": [("the judge is down",) * 2] * 9}))
    assert "Exact match on 9 prompts" in page["headline"]
    assert "base none tuned none Left out, since the grader failed (base 9, tuned 9): the judge is" in page["scores"]
    assert "The grader judge failed on 18 of 18 answers" in page["warnings"]


def test_capped_answers_lead_only_if_more_room_could_have_helped():
    rambling, cut = answers("billing", "This is about", "billing"), answers("billing", "billing", "bill")
    rambling[0].capped = cut[1].capped = True
    page = sections(scored([rambling] * 5))
    assert "length limit" not in page["headline"]
    assert "5 of the base model, 0 of the tuned one" in page["scores"]
    headline = sections(scored([rambling] * 5 + [cut] * 2))["headline"]
    assert "cut off 0 answers of the base model and 2 of the tuned one" in headline


def test_the_gate_shows_each_rule(full):
    assert words("gate").startswith("Passed the gate ✓ validCalls at least 0.75 15.0% → 80.0%")
    assert sections(full)["gate"].startswith(
        "Failed the gate ✓ answer on support better than base, beyond chance 36.7% → 83.3% "
        "✗ mmlu went from 0.68 to 0.5, and may worsen by at most 0.02"
    )
    assert "could not be measured" in words("gate", scores=None)
    assert "No gate was set" in words("gate", gate=[])


def test_the_fullest_run_shows_every_score_and_what_got_worse(full):
    page = sections(full)
    assert (len(full.graders), len(full.scores.datasets), len(full.benchmarks)) == (8, 4, 4)
    for name, value in full.scores.tuned.graders.items():
        assert re.search(rf"{name} {full.scores.changes[name].verdict}, .*? tuned {value:.1%}", page["scores"])
    for name, part in full.scores.datasets.items():
        own = page["datasets"].partition(f"{name} : ")[2].partition("Confusion matrix")[0]
        assert all(f"{grader} " in own and f" {value:.1%} " in own for grader, value in part.tuned.graders.items())
    assert page["datasets"].count("Confusion matrix") == 4
    assert "mmlu worse, -18.0 points lm-evaluation-harness's acc_norm. n = 100" in page["benchmarks"]
    assert page["headline"].startswith("The tuned model is better, but fails the gate")
    assert f"Got worse: mmlu (68.0% → 50.0%), answer on {'a' * 40} (85.0% → 35.0%)" in page["headline"]
    assert all(f"{name} Where does" in page["answers"].partition("Broken")[0] for name in full.scores.datasets)


def test_the_confusion_matrix_counts_the_tuned_answers():
    given = [("yes", "no", "yes")] * 4 + [("yes", "Sure", " no")] * 2 + [("no", "no", "no")] * 3 + [("no", "no", "No")]
    page = sections(scored([answers(*texts) for texts in given]))
    assert "1 yes 4 2 · 0% 67% 2 no · 3 1 100% 75%" in page["confusion"]
    assert page["confusion"].endswith("Reference Answer Times yes no 2 no No no label 1")
    assert "no label: 2 of the base model, 1 of the tuned one" in page["confusion"]


def test_many_labels_get_a_heat_map_and_their_commonest_mistakes():
    labels = [f"intent {number}" for number in range(77)]
    run = scored(label_answers(labels, wrong=2) + label_answers(labels, fixed=154)[2:])
    assert "There are 77 labels" in (text := sections(run)["confusion"])
    assert "Times intent 0 intent 1 1 intent 1 intent 2 1 Each label, the weakest first" in text
    assert "Right, tuned intent 0 intent 1 (1) 2 0% 50%" in text
    assert render_report(run).count('<rect class="better"') == 77


def test_only_labels_get_a_confusion_matrix():
    rows = [json.dumps({"id": number, "paid": True}) for number in range(9)]
    extracted = [answers(row, "It is paid.", row, dataset="orders") for row in rows]
    run = scored(extracted + label_answers(TICKETS, "tickets", fixed=9))
    assert [bool(confusion_matrix(run, name)) for name in (None, "orders", "tickets")] == [False, False, True]
    assert "100.0% of the answers are valid JSON, and 100.0% of the fields" in sections(scored(extracted))["headline"]
    assert "Valid JSON 9 0.0% 100.0% better" in sections(run)["datasets"]


def test_the_data_section_says_how_the_rows_were_read():
    left_out, skipped = "rows.csv: fields left out: id.", {"it has no answer": 188}
    read = contents(
        first_row="Q⟦A⟧", warnings=[left_out], skipped=skipped, first_skipped=dict.fromkeys(skipped, "line 7")
    )
    run = report_data(contents=read, warnings=["The rate is high.", left_out], has_skipped_file=True)
    page = sections(run)
    assert page["warnings"].startswith("Warnings The rate is high. Data has 1 warning about how")
    assert f"xlam-function-calling-60k xlam Warning {left_out}" in page["data"]
    assert "it has no answer The first: line 7 188" in page["data"]
    assert "Q<mark>⟦A⟧</mark>" in render_report(run)
    assert re.findall(r"\w+\.jsonl?", page["data"]) == ["answers.jsonl", "scores.json", "skipped.jsonl"]
    without_the_cache = sections(report_data(warnings=[left_out]))
    assert left_out in without_the_cache["warnings"] and "skipped.jsonl" not in without_the_cache["data"]


def test_scores_of_the_first_release_get_no_verdict():
    run = as_first_released(report_data())
    page = sections(run)
    assert "Exact calls on 20 prompts 15.0% → 80.0%" in page["headline"]
    assert "did not test whether a change may be chance" in page["headline"]
    assert "Exact calls +65.0 points" in page["scores"]
    assert not re.search("better,|worse,|unclear|forgetting", page["scores"])
    assert groups(run)[:2] == [("Fixed", "10 of 14"), ("Broken", "1")]


def test_one_model_is_not_compared_with_itself():
    run = scored(label_answers(right=20, wrong=10), recipe=recipe(task="evaluate"), trained=None)
    page = sections(run)
    assert page["headline"].startswith("The model's score Exact match on 30 prompts 66.7%")
    assert not re.search("(?i)tun(ed|ing)|chance|→", " ".join(page[name] for name in ("headline", "scores", "answers")))
    assert [title for title, _ in groups(run)] == ["Wrong", "Right"]


def test_cost_adds_up_and_needs_a_price():
    assert "train time limit 2026-09-21 14:23 1 h 30 min 8 12.00 30.00" in words("cost")
    assert words("cost").endswith("20.50 51.25")
    unpriced = words("cost", attempts=[Attempt(stage="train", started=0, seconds=1800, gpus=2)])
    assert unpriced.endswith("GPU hours train wrote this report 1970-01-01 00:00 30 min 2 1.00 In all 30 min 1.00")


def test_a_training_job_shows_where_its_time_went():
    usage = {"firstStepAt": 1030, "lastStepAt": 4596, "stepSeconds": 3530, "gpuUtilization": 0.97, "powerWatts": 5120}
    page = render_report(
        report_data(attempts=[Attempt(stage="train", started=1000, seconds=3600, gpus=8, report={"usage": usage})])
    )
    assert "98% of the time in steps, 30 s before the first, 4 s after the last, GPUs 97% busy at 5,120 W" in page


def test_answers_are_grouped_and_bounded():
    pairs = label_answers(fixed=300, broken=1, right=99)
    for answer in (answer for pair in pairs for answer in pair):
        answer.prompt = answer.asked = "x" * 50_000
    run = scored(pairs)
    assert groups(run) == [("Fixed", "10 of 300"), ("Broken", "1"), ("Right before and after", "3 of 99")]
    assert len(render_report(run)) < 200_000


def test_a_run_with_nothing_to_show_has_a_report():
    bare = {"trained": None, "scores": None, "answers": [], "gate": [], "attempts": []}
    assert [words(section, **bare) for section in ("curves", "answers", "cost")] == [None] * 3
    assert "nothing was scored" in words("headline", **bare)


def test_a_signed_url_loses_its_secrets_and_broken_unicode_can_be_saved():
    spec = recipe(datasets=[{"source": "https://me:hunter2@data.example/rows.jsonl?signature=hunter2"}])
    page = render_report(report_data(recipe=spec, name="half \ud83d")).encode()
    assert b"https://data.example/rows.jsonl" in page
    assert b"hunter2" not in page


@pytest.mark.parametrize("run", [*map(trained, (1, 2, 301, 100_000)), LossHistory(losses=[0, 0])], ids=range(5))
def test_curves_of_any_length_stay_inside_the_plot(run):
    curves = training_curves(run)
    assert 1 <= len(curves.training) <= MAX_POINTS
    assert all(0 <= place <= 100 for point in curves.training + curves.spread + curves.holdout for place in point)
    assert 2 <= len(curves.step_ticks) <= 7


def test_downsampling_keeps_a_spike():
    curves = training_curves(LossHistory(losses=[1] * 50_000 + [10] + [1] * 49_999))
    assert min(y for _, y in curves.spread) == curves.value_ticks["10"]


def test_it_renders_from_a_zip_without_torch(tmp_path):
    package = Path(slurmtune_trainer.__file__).parent
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        for path in [*package.rglob("*.py"), *package.rglob("*.jinja")]:
            archive.write(path, path.relative_to(package.parent))
    program = """
import sys
from slurmtune_trainer.reporting import card, push, report
from slurmtune_trainer.runtime.tracking import trackers
from support.browser import in_browser
from support.report_data import report_data
assert "code.zip" in report.__file__ and not {"torch", "transformers", "wandb", "mlflow"} & set(sys.modules)
run = report_data()
print(report.render_report(run).count("Passed the gate"), card.render_card(run, "model").count("## Use"))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([f"{tmp_path}/code.zip", *sys.path])}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "1 1\n"
