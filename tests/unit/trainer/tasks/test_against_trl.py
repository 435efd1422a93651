"""TRL's trainers are the oracle for our losses, gradients and optimiser."""

from functools import cache
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from slurmtune_api.job_spec import Hardware
from slurmtune_trainer.data.formats.registry import to_example
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.planning.mixtures import balancing_of
from slurmtune_trainer.planning.plan import optimizations_of
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.tasks.base import task_for
from slurmtune_trainer.training.layout import trainable_model
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner
from slurmtune_trainer.training.precompute import Precomputer
from slurmtune_trainer.training.trainer import Trainer
from support.engines import one_rank
from support.stages import Stages
from support.tiny import alpaca_rows, make_model, pair_rows, write_jsonl

pytestmark = pytest.mark.slow
STEPS, RATE, BETA = 3, 1e-3, 0.2
ROWS = {"sft": alpaca_rows(4), "dpo": pair_rows(4)}
TRAINING = {"learningRate": RATE, "schedule": "linear", "warmup": 0, "weightDecay": 0.1, "maxGradNorm": 0.5}
TRAINING |= {"adam": {"beta1": 0.6, "beta2": 0.8, "epsilon": 1e-6}}
MIXTURE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
MIXTURE |= {"moe_intermediate_size": 16}
# Nothing follows an answer's end token. TRL would train on that too, though a model never has to write it.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def snapshot(model, part):
    return {name: part(weight).detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


class Case:
    def __init__(self, root, task, method, **config):
        (make_model(root / "model", **config) / "chat_template.jinja").write_text(TEMPLATE)
        rows = write_jsonl(root / "rows.jsonl", ROWS[task])
        self.stages = Stages(
            root, root / "model", rows, task=task, method=method, training=TRAINING, dpo={"beta": BETA}
        )
        self.stages.run("prepare")
        self.prepared = self.stages.workspace.load_prepared()
        self.tokens = TokenizedData(Path(self.prepared.tokens_path))
        self.losses, self.gradients, self.weights = self._ask_trl(root, task)

    def runner(self, token_budget=0, *, fast=True):
        layout, ranks = Layout(Mesh(), token_budget, 0), one_rank(torch.device("cpu"))
        model = trainable_model(self.prepared, layout, ranks.device, self.tokens.contents.stop_token_id)
        engine = Engine(model)
        engine.configure(optimizations_of(self.prepared, Hardware(gpus=0), layout).used if fast else [])
        return MicroBatchRunner(engine, layout, ranks, lambda: None)

    def _ask_trl(self, root, task):
        """TRL renders, tokenises and masks the rows itself."""
        gradients = []

        class Spy(TrainerCallback):
            def on_pre_optimizer_step(self, *_, model, **__):
                gradients.append(snapshot(model, lambda weight: weight.grad))

        settings = {"max_steps": STEPS, "learning_rate": RATE, "weight_decay": 0.1, "max_grad_norm": 0.5}
        settings |= {"adam_beta1": 0.6, "adam_beta2": 0.8, "adam_epsilon": 1e-6}
        settings |= {"output_dir": root / "trl", "logging_steps": 1, "save_strategy": "no", "report_to": []}
        settings |= {"per_device_train_batch_size": 4, "use_cpu": True, "bf16": False}
        examples = [vars(to_example(row)) for row in ROWS[task]]
        rows = Dataset.from_list([{key: value for key, value in row.items() if value} for row in examples])
        trainer = {"sft": SFTTrainer, "dpo": DPOTrainer}[task](
            self.runner(fast=False).model,
            args=SFTConfig(assistant_only_loss=True, **settings) if task == "sft" else DPOConfig(beta=BETA, **settings),
            train_dataset=rows,
            processing_class=AutoTokenizer.from_pretrained(root / "model"),
            callbacks=[Spy()],
        )
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return losses, gradients, snapshot(trainer.model, lambda weight: weight)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return cache(lambda task, method, **config: Case(tmp_path_factory.mktemp("oracle"), task, method, **config))


@pytest.mark.xdist_group("trl")
@pytest.mark.parametrize("token_budget", [0, 100, 10**6], ids=["four micro-batches", "some", "one"])
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("task", ROWS)
def test_losses_gradients_and_weights_equal_trls(cases, task, method, token_budget):
    assert_as_trl(cases(task, method), token_budget)


@pytest.mark.xdist_group("trl")
@pytest.mark.parametrize(("token_budget", "fast"), [(0, True), (10**6, True), (10**6, False)])
@pytest.mark.parametrize("task", ROWS)
def test_a_mixture_in_full_tuning_gets_trls_balancing_loss_however_the_batch_is_split(cases, task, token_budget, fast):
    case = cases(task, "full", **MIXTURE)
    assert balancing_of(case.prepared.shape) == MIXTURE["router_aux_loss_coef"]
    assert_as_trl(case, token_budget, fast=fast)


def assert_as_trl(case, token_budget, *, fast=True):
    runner, rows, ours = case.runner(token_budget, fast=fast), [0, 1, 2, 3], task_for(case.prepared.recipe)
    job = Job(case.stages.new_job("train"), lambda _: None)
    ours.setup(case.tokens, Precomputer(rows, 4, runner, job.workspace, job.reporter, job.stop))
    samples = ours.samples(rows)
    assert len({len(sample.sequences[0].tokens) for sample in samples}) > 1
    trainer = Trainer(runner, ours, STEPS, balancing_of(case.prepared.shape))
    for expected in case.gradients:
        trainer.train_step(samples)
        torch.testing.assert_close(snapshot(runner.model, lambda weight: weight.grad), expected, rtol=1e-3, atol=2e-5)
    assert trainer.history.losses == pytest.approx(case.losses, abs=1e-4)
    assert case.losses[-1] < case.losses[0]
    # A tenth of one step: Adam magnifies the rounding in a gradient that is nearly zero.
    torch.testing.assert_close(snapshot(runner.model, lambda weight: weight), case.weights, rtol=0, atol=RATE / 10)
