import logging
import threading
import time

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import StageError, as_stage_error
from slurmtune_trainer.core.files import Ownership, remove, temporary_path
from slurmtune_trainer.core.records import LossHistory, load
from slurmtune_trainer.launcher.allocation import reserve_port
from slurmtune_trainer.modeling.mesh import RankInfo
from slurmtune_trainer.runtime.reporter import Reporter
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.training.distributed import ProcessGroup
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner
from slurmtune_trainer.training.snapshot import Snapshot
from support.stages import Stages, terminate
from support.tiny import assert_same_weights

pytestmark = pytest.mark.slow
WITH_DROPOUT = {"lora": {"dropout": 0.1}}
EVERY_OTHER_STEP = {"every": 2, "keep": 2}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model, alpaca):
    return Stages(tmp_path_factory.mktemp("unbroken"), model, alpaca, **WITH_DROPOUT).train()


@pytest.fixture
def stages(tmp_path, model, alpaca):
    stages = Stages(tmp_path, model, alpaca, **WITH_DROPOUT)
    stages.run("prepare")
    return stages


def saved_steps(stages):
    return sorted(int(path.name.removeprefix("step-")) for path in stages.workspace.scratch.glob("step-*"))


def stop_at(stages, step, **options):
    with pytest.raises(StageError, match=f"Stopped at step {step}") as raised:
        stages.run("train", at_step={step: terminate}, **options)
    assert raised.value.code == Exit.STOPPED


def test_the_adapter_opens_in_plain_peft_and_changes_the_outputs(unbroken, model):
    tokens = torch.tensor([[20, 30, 40]])
    tuned = AutoPeftModelForCausalLM.from_pretrained(unbroken)(tokens).logits
    assert (tuned - AutoModelForCausalLM.from_pretrained(model)(tokens).logits).abs().max() > 0.01


def test_a_signal_loses_no_step_and_the_resumed_run_is_bit_for_bit_the_same(stages, unbroken):
    stop_at(stages, 3)
    assert saved_steps(stages) == [3]
    stop_at(stages, 4)
    assert_same_weights(stages.train(), unbroken, exactly=True)
    assert not stages.workspace.scratch.exists()


@pytest.mark.parametrize("ranks", [2, 5], ids=["two ranks", "more ranks than rows"])
def test_the_rank_count_changes_neither_losses_nor_weights(stages, unbroken, ranks):
    assert stages.train_on_ranks(ranks) == ["done"] * ranks
    assert_same_weights(stages.workspace.adapter, unbroken, exactly=False)
    expected = load(LossHistory, unbroken.with_name("training.json")).losses
    assert stages.losses == pytest.approx(expected, abs=1e-4)


def test_a_signal_to_one_rank_stops_all_at_one_step_and_fewer_ranks_resume(stages, unbroken):
    assert stages.train_on_ranks(2, terminate_last_rank_at=5) == ["Stopped at step 5."] * 2
    assert saved_steps(stages) == [5]
    assert_same_weights(stages.train(), unbroken, exactly=False)


def test_ranks_that_do_not_meet_give_up(stages, monkeypatch):
    job_spec = stages.job_spec("train", ranks=2, hang_timeout_seconds=2)
    with reserve_port() as port, pytest.raises(StageError, match="did not meet at head-node") as raised:
        monkeypatch.setenv("MASTER_ADDR", "head-node")
        monkeypatch.setenv("MASTER_PORT", str(port.getsockname()[1]))
        ProcessGroup(RankInfo(0, 2), torch.device("cpu"), Reporter(print), job_spec.hang_timeout_seconds)
    assert raised.value.reason == "RendezvousFailed"


def test_training_goes_on_while_a_checkpoint_is_written_and_it_holds_its_own_step(stages, unbroken, monkeypatch):
    real, slow_disk = Snapshot.write, threading.Event()
    monkeypatch.setattr(Snapshot, "write", lambda snapshot: slow_disk.wait(60) and real(snapshot))

    def still_writing():
        assert saved_steps(stages) == []
        slow_disk.set()
        terminate()

    with pytest.raises(StageError, match="Stopped at step 7"):
        stages.run("train", at_step={7: still_writing}, checkpoint={"every": 4})
    assert saved_steps(stages) == [4, 7]
    remove(stages.workspace.scratch / "step-00000007")
    assert_same_weights(stages.train(), unbroken, exactly=True)


def test_a_large_checkpoint_goes_straight_to_the_disk_tensor_by_tensor(stages, unbroken, monkeypatch):
    monkeypatch.setattr("slurmtune_trainer.training.snapshot._SHARE_OF_HOST_MEMORY", 0)
    monkeypatch.setattr("slurmtune_trainer.training.snapshot._MAX_FILE_BYTES", 0)
    stop_at(stages, 3)
    assert len(list(stages.workspace.scratch.glob("*/*.distcp"))) > 100
    assert_same_weights(stages.train(), unbroken, exactly=True)


def test_a_long_read_or_write_is_no_hang_unless_it_outlasts_a_slow_disk(stages, monkeypatch):
    monkeypatch.setattr("slurmtune_trainer.runtime.reporter._HEARTBEAT_SECONDS", 0.01)
    heard = threading.Event()
    job = Job(stages.job_spec("train"), lambda _: heard.set())
    with job.reporter.slow_io(0):
        assert not heard.wait(0.1)
    with job.reporter.slow_io(10**12):
        assert heard.wait(60)


def test_checkpoints_come_by_steps_and_only_the_newest_are_kept(stages):
    stop_at(stages, 7, checkpoint=EVERY_OTHER_STEP | {"keep": 3})
    assert saved_steps(stages) == [4, 6, 7]


def test_checkpoints_come_by_time(stages, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    with pytest.raises(StageError):
        stages.run("train", at_step={2: lambda: clock.insert(0, 899), 3: lambda: clock.insert(0, 901), 6: terminate})
    assert saved_steps(stages) == [3, 6]


DAMAGE = {
    "cut weights": (lambda folder: (folder / "__0_0.distcp").write_bytes(b"PK"), "Resuming from step 4"),
    "no manifest": (lambda folder: (folder / "manifest.json").unlink(), "Resuming from step 4"),
    "killed in mid-save": (lambda folder: folder.rename(folder.with_name(".partial-1")), "Resuming from step 4"),
    "none whole": (lambda folder: [path.write_text("") for path in folder.parent.glob("*/*.distcp")], "from step 0"),
}


@pytest.mark.parametrize(("damage", "said"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_is_passed_over(stages, unbroken, caplog, damage, said):
    stop_at(stages, 5, checkpoint=EVERY_OTHER_STEP)
    damage(stages.workspace.scratch / "step-00000005")
    with caplog.at_level(logging.INFO):
        assert_same_weights(stages.train(), unbroken, exactly=True)
    assert said in caplog.text


def fill_up(stages, step):
    """That step's save writes to the device that is always full."""
    job = (stages.root / "directory/owner").read_text()
    (draft := temporary_path(stages.workspace.scratch / f"step-{step:08d}", job)).mkdir()
    (draft / "__0_0.distcp").symlink_to("/dev/full")


def test_a_last_checkpoint_that_finds_no_room_does_not_cost_the_result(stages, unbroken):
    assert_same_weights(
        stages.train(at_step={6: lambda: fill_up(stages, 7)}, checkpoint={"every": 7}), unbroken, exactly=True
    )


def test_a_full_disk_is_named_and_leaves_older_checkpoints_whole(stages, unbroken):
    with pytest.raises(StageError, match=r"needs 0\.\d MiB in .*/checkpoints, which is full") as raised:
        stages.run("train", at_step={3: lambda: fill_up(stages, 4)}, checkpoint=EVERY_OTHER_STEP | {"keep": 1})
    assert (raised.value.code, saved_steps(stages)) == (Exit.DISK_FULL, [2])
    assert_same_weights(stages.train(), unbroken, exactly=True)


def test_a_job_that_was_replaced_publishes_nothing(stages):
    with pytest.raises(StageError, match="newer job") as raised:
        take_over = Ownership(stages.root / "directory", "successor").take
        stages.run("train", at_step={2: take_over}, checkpoint=EVERY_OTHER_STEP)
    assert (raised.value.code, saved_steps(stages)) == (Exit.SUPERSEDED, [])


def test_a_deadline_stops_training_at_a_checkpoint(stages):
    with pytest.raises(StageError) as raised:
        stages.run("train", deadline=0)
    assert (raised.value.code, saved_steps(stages)) == (Exit.BUDGET_SPENT, [1])


def test_a_job_that_finds_the_adapter_trains_no_step(stages):
    stages.train()
    assert stages.run("train", at_step={1: pytest.fail}).next == "evaluate"


def test_a_loss_that_is_not_finite_names_its_step(tmp_path, model, alpaca):
    with pytest.raises(StageError, match=r"became (nan|inf) at step [23]") as raised:
        Stages(tmp_path, model, alpaca, training={"learningRate": 1e30}).train()
    assert raised.value.code == Exit.LOSS_NOT_FINITE


def test_a_gpu_job_that_finds_no_gpu_fails(stages, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(StageError, match=r"gpus\.emulated") as raised:
        stages.run("train", gpus=1)
    assert raised.value.code == Exit.NO_GPU


def limit_memory(monkeypatch, fits):
    """A CPU cannot be made to raise a GPU's error. It comes after the forward pass, with gradients half summed."""
    real = MicroBatchRunner.forward

    def forward(runner, samples, *arguments):
        losses = real(runner, samples, *arguments)
        if runner.model.training and not fits(runner.layout, samples):
            losses.sum().backward()
            raise torch.OutOfMemoryError("CUDA out of memory")
        return losses

    monkeypatch.setattr(MicroBatchRunner, "forward", forward)


@pytest.mark.parametrize(
    "fits",
    [lambda _, rows: len(rows) <= 2, lambda layout, rows: len(rows) == 1 and layout.checkpointed_share == 1],
    ids=["smaller micro-batches", "gradient checkpointing"],
)
def test_running_out_of_gpu_memory_changes_nothing_but_the_split(tmp_path, model, alpaca, monkeypatch, fits):
    roomy = Stages(tmp_path / "roomy", model, alpaca).train()
    limit_memory(monkeypatch, fits)
    assert_same_weights(Stages(tmp_path / "tight", model, alpaca).train(), roomy, exactly=False)


def test_when_nothing_fits_the_job_says_so(stages, monkeypatch):
    limit_memory(monkeypatch, lambda *_: False)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        stages.run("train")
    assert as_stage_error(raised.value).code == Exit.GPU_OUT_OF_MEMORY


def test_running_out_of_host_memory_is_told_from_a_crash():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert as_stage_error(raised.value).code == Exit.HOST_OUT_OF_MEMORY


def test_each_setting_changes_the_losses(tmp_path, model, alpaca):
    changes = [
        {},
        *({"lora": lora} for lora in [{"alpha": 8}, {"dropout": 0.5}, {"targets": ["v_proj"]}]),
        *(
            {"training": own}
            for own in [{"seed": 1}, {"warmup": 0.9}, {"schedule": "constant"}, {"schedule": "linear"}]
        ),
    ]
    runs = [Stages(tmp_path, model, alpaca, **change) for change in changes]
    assert len({run.train() and tuple(run.losses) for run in runs}) == len(changes)
