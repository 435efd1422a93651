"""One family's way through every stage, and out by its model cards."""

import pytest
import torch

from slurmtune_trainer.modeling.loading import load_base
from slurmtune_trainer.stages import train
from support.card_reader import TOKENS
from support.families import FAMILIES, is_tower, make_family
from support.stages import Stages
from support.tiny import weights_of

JOB_SPEC = {"evaluation": {"prompts": 2, "maxNewTokens": 4}, "output": {"merge": True}}
SHORT = {"training": {"maxSteps": 4, "batchSize": 2}, "data": {"holdoutRows": 2}}


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=torch.tensor(TOKENS)).logits


def assert_family_works(folder, name, rows, logits_by_card):
    """Returns the stages, and their last report."""
    base, trained, publish = make_family(folder / "base", name), {}, train.publish_result

    stages = Stages(folder, base, rows, JOB_SPEC, **SHORT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "publish_result", lambda model, *rest: publish(trained.setdefault("model", model), *rest))
        patch.setattr("slurmtune_trainer.metrics.evaluator.CHAT_ANSWER_TOKENS", 2)
        planned = stages.run("prepare").plan
        used = stages.run("train").plan
        report = stages.finish()
    assert not any("start-up" in why for why in used.skipped_savings.values()), used.skipped_savings
    assert report.scores.tuned.loss < report.scores.base.loss
    assert report.scores.tuned.valid_calls is not None

    adapter = weights_of(stages.result)
    assert planned.trainable_parameters == sum(weight.numel() for weight in adapter.values())
    assert not any(map(is_tower, adapter))
    moved = {_kind(key) for key, weight in adapter.items() if "lora_B" in key and weight.any()}
    assert moved == {_kind(key) for key in adapter if "lora_B" in key}, moved

    before, merged = weights_of(base), weights_of(stages.workspace.model)
    if not FAMILIES[name].storage:
        assert merged.keys() == before.keys()
    if FAMILIES[name].towers:
        assert (towers := list(filter(is_tower, before)))
        assert all(torch.equal(merged[key].bfloat16(), before[key].bfloat16()) for key in towers)

    tuned = logits(trained["model"])
    learned = _distance(logits(load_base(base, stages.recipe, torch.device("cpu"))), tuned)
    whole = trained["model"].merge_and_unload()
    assert _distance(logits(whole), tuned) < 1e-3 * learned
    scales = [buffer for key, buffer in whole.named_buffers() if key.endswith("embed_scale")]  # Gemma's
    for weight in [*whole.parameters(), *scales]:
        weight.data = weight.data.bfloat16().float()  # as a merged model is stored and loaded
    # Training on a CPU dequantizes to fp32, and the card and the merge to bf16.
    tolerance = (0.2 if FAMILIES[name].storage in ("fp8", "mxfp4") else 1e-3) * learned
    assert _distance(logits_by_card(stages.result), tuned) < tolerance
    assert _distance(logits_by_card(stages.workspace.model), logits(whole)) < tolerance
    return stages, report.model_copy(update={"plan": used})


def _distance(one, other):
    """For the median token, since rounding can send a few to another expert."""
    return (one - other).norm(dim=-1).median()


def _kind(key):
    return key.partition(".lora_")[0].rpartition(".layers.")[2].lstrip("0123456789")
