import html
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import slurmtune_trainer
from slurmtune_api.evaluation import GateRule
from slurmtune_trainer.core.records import Attempt, LossHistory
from slurmtune_trainer.metrics.records import Answer
from slurmtune_trainer.reporting.report import MAX_POINTS, loss_curves, render_report
from slurmtune_trainer.reporting.report_data import comparisons
from support.browser import in_browser
from support.report_data import answers, recipe, report_data, trained

HOSTILE = "</pre></title></style>\"'><script>document.title='ran'</script><img src=x><marquee>{{ 7 * 7 }}&amp;"


def words(section, **changes):
    found = re.search(rf'<section id="{section}".*?</section>', render_report(report_data(**changes)), re.DOTALL)
    return found and " ".join(html.unescape(re.sub("<[^>]*>", " ", found[0])).split())


def test_in_a_browser_hostile_text_stays_text_and_fits_a_phone(tmp_path):
    text = HOSTILE + "w" * 300
    said = Answer(prompt=text, asked=text, reference=text, answer=text, right=False, capped=True)
    spec = recipe(
        model={"source": f"/{text}", "chatTemplateKwargs": {text: text}},
        datasets=[{"source": f"/{text}", "columns": {text: HOSTILE}}],
        lora={"targets": [HOSTILE], "overrides": {text: text}},
    )
    page = render_report(report_data(name=text, fingerprint=text, base_model=text, recipe=spec, answers=[(said, said)]))
    seen = in_browser(page, tmp_path)
    assert seen["title"] == f"{text} · slurmtune report"
    assert not {"script", "img", "marquee"} & set(seen["tags"])
    assert seen["answers"] == [text] * 4
    assert (seen["overflow"], seen["requests"]) == (0, 0)
    assert seen["curve"] > 200


def test_the_verdict_follows_the_gate():
    assert words("verdict").startswith("Passed the gate ✓ validCalls at least 0.75")
    failed = words("verdict", gate=[GateRule(metric="validCalls", min=0.9), GateRule(metric="loss", max=1)])
    assert failed.startswith("Failed the gate")
    assert "✗ validCalls is 0.8, under the minimum of 0.9 ✓ loss at most 1" in failed
    assert "could not be measured" in words("verdict", scores=None)
    assert "not judged" in words("verdict", gate=[])


def test_scores_come_with_their_direction_and_uncertainty():
    trends = {row.metric: row.trend for row in comparisons(report_data().scores)}
    assert [trends[metric] for metric in ("loss", "validCalls", "falseCalls", "chatLoss")] == [
        *("better", "better", "worse", "unclear")
    ]
    assert "n = 170 base 10.0% 9.6% to 11.1% tuned 70.0% 67.2% to 71.7%" in words("scores")
    assert "7 of the base model, 1 of the tuned one" in words("scores")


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
    many = [answers("x" * 50_000, *rights) for rights in [(False, True)] * 300 + [(True, False)] + [(True, True)] * 99]
    assert re.findall(r"(?:Fixed|Broken|Others) \d+(?: of \d+)?", words("answers", answers=many)) == [
        *("Fixed 25 of 300", "Broken 1", "Others 10 of 99")
    ]
    assert len(render_report(report_data(answers=many))) < 1_000_000


def test_a_run_with_nothing_to_show_has_a_report():
    bare = {"trained": None, "scores": None, "answers": [], "gate": [], "attempts": []}
    assert [words(section, **bare) for section in ("curves", "answers", "cost")] == [None] * 3
    assert "nothing was scored" in words("scores", **bare)


def test_a_signed_url_loses_its_secrets_and_broken_unicode_can_be_saved():
    spec = recipe(datasets=[{"source": "https://me:hunter2@data.example/rows.jsonl?signature=hunter2"}])
    page = render_report(report_data(recipe=spec, name="half \ud83d")).encode()
    assert b"https://data.example/rows.jsonl" in page
    assert b"hunter2" not in page


@pytest.mark.parametrize("run", [*map(trained, (1, 2, 301, 100_000)), LossHistory(losses=[0, 0])], ids=range(5))
def test_curves_of_any_length_stay_inside_the_plot(run):
    curves = loss_curves(run)
    assert 1 <= len(curves.training) <= MAX_POINTS
    assert all(0 <= place <= 100 for point in curves.training + curves.spread + curves.holdout for place in point)
    assert 2 <= len(curves.step_ticks) <= 7


def test_downsampling_keeps_a_spike():
    curves = loss_curves(LossHistory(losses=[1] * 50_000 + [10] + [1] * 49_999))
    assert min(y for _, y in curves.spread) == curves.loss_ticks["10"]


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
