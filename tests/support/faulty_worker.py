"""The self-test's worker, with a fault planted in the cases that FAULTS, a JSON object, names by their folder."""

import json
import os
import signal
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from slurmtune_trainer.engine import chunked_loss
from slurmtune_trainer.stages.selftest import worker
from slurmtune_trainer.training.trainer import Trainer


def on_the_last_rank(misbehave, rank_info):
    is_last = rank_info.rank == rank_info.world_size - 1
    return patch.object(Trainer, "train_step", lambda *_: misbehave()) if is_last else nullcontext()


def crash():
    raise RuntimeError(f"planted fault, with {os.getenv('TOKEN')}")


def forgets_the_moments():
    real = Trainer.finish_loading

    def finish_loading(trainer, state, history):
        real(trainer, state, history)
        for of_weight in state.values():
            of_weight["exp_avg"].zero_()

    return patch.object(Trainer, "finish_loading", finish_loading)


def doubles_the_gradients():
    real = Trainer._accumulate_gradients

    def accumulate(trainer, *arguments):
        real(trainer, *arguments)
        for weight in trainer._weights.values():
            weight.grad.mul_(2)

    return patch.object(Trainer, "_accumulate_gradients", accumulate)


def chunks_wrongly():
    real = chunked_loss.chunked_head
    return patch.object(chunked_loss, "chunked_head", lambda model, targets, *rest: real(model, targets.roll(1), *rest))


def answer(self, request, real=worker.Worker.answer):
    faults = {
        "crash": lambda: on_the_last_rank(crash, self._rank_info),
        "die": lambda: on_the_last_rank(lambda: os.kill(os.getpid(), signal.SIGKILL), self._rank_info),
        "hang": lambda: on_the_last_rank(lambda: time.sleep(3600), self._rank_info),
        "forget": forgets_the_moments,
        "double": doubles_the_gradients,
        "chunk": chunks_wrongly,
        "idle": lambda: patch.object(Trainer, "_optimizer_step", lambda *_: None),
    }
    fault = json.loads(os.environ["FAULTS"]).get(Path(request.spec.directory).name)
    with faults.get(fault, nullcontext)():
        return real(self, request)


if __name__ == "__main__":
    worker.Worker.answer = answer
    worker.main()
