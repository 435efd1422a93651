"""TRL's SFTTrainer is the oracle for our loss, gradients and optimiser."""

from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from slurmtune_trainer.data.formats import to_conversation
from slurmtune_trainer.data.store import Tokens
from slurmtune_trainer.job import Job
from slurmtune_trainer.models import add_adapter, load_base
from slurmtune_trainer.train.learner import Learner
from slurmtune_trainer.train.ranks import Ranks
from support.stages import Stages
from support.tiny import alpaca_rows, chat_template, write_jsonl

CPU, ROWS, STEPS = torch.device("cpu"), alpaca_rows(4), 3
TRAINING = {"learningRate": 1e-2, "schedule": "linear", "warmup": 0, "weightDecay": 0.1, "maxGradNorm": 0.5}


@pytest.fixture(scope="module")
def stages(tmp_path_factory, model):
    root = tmp_path_factory.mktemp("oracle")
    stages = Stages(root, model, write_jsonl(root / "rows.jsonl", ROWS), training=TRAINING)
    stages.run("prepare")
    return stages


def new_model(stages):
    return add_adapter(load_base(stages.recipe.model.source, CPU), stages.recipe.lora, seed=0)


def snapshot(model, part):
    return {name: part(weight).detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.fixture(scope="module")
def oracle(stages, model):
    """TRL renders, tokenises and masks the rows itself. Its template's marks are moved to leave out the line break
    after an answer's end token, which a model never has to write."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    marked = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    system = chat_template("smollm2").split("{{ '")[1].split("' }}")[0]
    tokenizer.chat_template = (
        f"{system}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{marked}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    )
    gradients = []

    class Spy(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append(snapshot(model, lambda weight: weight.grad))

    settings = SFTConfig(
        output_dir=stages.root / "trl",
        assistant_only_loss=True,
        max_steps=STEPS,
        per_device_train_batch_size=len(ROWS),
        learning_rate=1e-2,
        weight_decay=0.1,
        max_grad_norm=0.5,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        bf16=False,
    )
    rows = Dataset.from_list([{"messages": to_conversation(row).messages} for row in ROWS])
    trainer = SFTTrainer(new_model(stages), settings, train_dataset=rows, processing_class=tokenizer, callbacks=[Spy()])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, gradients, snapshot(trainer.model, lambda weight: weight)


@pytest.mark.parametrize("token_budget", [0, 250, 10**6], ids=["four micro-batches", "some", "one padded batch"])
def test_losses_gradients_and_weights_equal_trls(stages, oracle, token_budget):
    losses, gradients, weights = oracle
    sequences = Tokens(Path(stages.workspace.pinned().tokens_path)).sequences(range(len(ROWS)))
    assert len({len(sequence.tokens) for sequence in sequences}) > 1
    ranks = Ranks(Job(stages.order("train"), print), CPU)
    learner = Learner(new_model(stages), stages.recipe.training, STEPS, ranks, lambda: None)
    learner.token_budget = token_budget
    for expected in gradients:
        learner.learn(sequences)
        torch.testing.assert_close(snapshot(learner.model, lambda weight: weight.grad), expected, rtol=1e-3, atol=1e-5)
    assert learner.losses == pytest.approx(losses, abs=1e-4)
    # A twentieth of one step: Adam magnifies the rounding in a gradient that is nearly zero.
    torch.testing.assert_close(snapshot(learner.model, lambda weight: weight), weights, rtol=0, atol=5e-4)
