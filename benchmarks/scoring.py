"""Answers to xLAM prompts: slurmtune's sampler beside Transformers' `generate` and `generate_batch`.

On CPUs it compares CPU seconds, so run it with OMP_NUM_THREADS=1. On a GPU it compares the wall clock.
"""

import argparse
import copy
import tempfile
import time
from contextlib import closing, nullcontext
from pathlib import Path

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import workloads
from slurmtune_api.recipe import Lora
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.engine.continuous_batching import GenerationRequest
from slurmtune_trainer.engine.generation import fill_answers
from slurmtune_trainer.engine.onednn import onednn_linear
from slurmtune_trainer.engine.sampling import Sampling
from slurmtune_trainer.metrics.evaluator import evaluation_engine
from slurmtune_trainer.modeling.loading import load_base
from slurmtune_trainer.modeling.lora import add_adapter, lora_config
from support.stages import Stages

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
PEERS = ["generate_static:200", "generate_batch:200:8192"] if CUDA else ["generate_static:32", "generate_batch:4:256"]


def generate(model, prompts, samples, settings, batch, **options):
    """Left-padded batches, sorted by length, which most scripts do not do."""
    rows, end, answers = [prompt for prompt in prompts for _ in range(samples)], settings.eos_token_id, {}
    by_length, settings = sorted(range(len(rows)), key=lambda row: len(rows[row])), copy.deepcopy(settings)
    settings.update(**options)
    for first in range(0, len(rows), batch):
        own = by_length[first : first + batch]
        width = len(rows[own[-1]])
        ids = torch.tensor([[-1] * (width - len(rows[row])) + rows[row] for row in own], device=DEVICE)
        written = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), generation_config=settings)
        for row, tokens in zip(own, written[:, width:].tolist(), strict=True):
            answers[row] = tokens[: tokens.index(end) + 1] if end in tokens else tokens
    return [answers[row] for row in range(len(rows))]


def generate_static(*arguments):
    return generate(*arguments, cache_implementation="static")


def generate_batch(model, prompts, samples, settings, requests, tokens):
    settings = copy.deepcopy(settings)
    settings.num_return_sequences = samples
    cache = {} if CUDA else {"page_size": 32, "num_blocks": 256}
    batching = ContinuousBatchingConfig(max_requests_per_batch=requests, max_batch_tokens=tokens, **cache)
    return [output.generated_tokens for output in model.generate_batch(prompts, settings, batching).values()]


def ours(model, prompts, samples, settings, uses_onednn):
    """With the parity check at start-up."""
    requests = [
        GenerationRequest(
            prompt, settings.max_new_tokens, sampling=Sampling(1, (row, sample)) if settings.do_sample else None
        )
        for row, prompt in enumerate(prompts)
        for sample in range(samples)
    ]
    with closing(evaluation_engine(model)) as engine:
        engine.configure([name for name in engine.optimizations if name != "oneDnn" or uses_onednn])
        fill_answers(engine, requests, [settings.eos_token_id], lambda: None)
    return [request.answer for request in requests]


def timed(work, *arguments):
    clock = time.perf_counter if CUDA else time.process_time
    began = clock()
    return work(*arguments), clock() - began


def load(arguments):
    """The model, the prompts and the stop token."""
    with tempfile.TemporaryDirectory() as folder:
        job_spec = {"hardware": {"gpus": int(CUDA)}, "gpus": int(CUDA), "cpus_per_rank": None}
        rows = arguments.rows or workloads.xlam_rows(Path(folder, "rows.jsonl"))
        stages = Stages(Path(folder), workloads.SMOLLM2, rows, job_spec, data={"holdoutRows": 0})
        stages.run("prepare")
        prepared = stages.workspace.load_prepared()
        data = TokenizedData(Path(prepared.tokens_path))
        tokenizer, texts = data.tokenizer(False), (data.row(int(row)).question.prompt for row in data.train_rows)
        prompts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
        prompts = [prompt for prompt in prompts if arguments.lengths[0] <= len(prompt) <= arguments.lengths[1]]
        model = load_base(prepared.start.model, prepared.recipe, DEVICE)
        return model, prompts[: arguments.prompts], data.contents.stop_token_id


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=Path, help="any file that slurmtune reads, in place of XLAM")
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--lengths", type=int, nargs=2, default=(1, 10**6), help="a prompt's fewest and most tokens")
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    parser.add_argument("--samples", type=int, default=1, help="of each prompt, at temperature 1. One alone is greedy")
    parser.add_argument("--adapter", action="store_true", help="adds a new LoRA adapter, which the peers get merged")
    parser.add_argument("--onednn", action="store_true", help="all multiply through oneDNN, not torch's own choice")
    parser.add_argument(
        "--peers", nargs="*", default=PEERS, help="generate:ROWS, generate_static:ROWS or generate_batch:ROWS:TOKENS"
    )
    arguments = parser.parse_args()
    model, prompts, stop = load(arguments)
    model.generation_config = GenerationConfig()
    sampling = {"do_sample": True, "top_k": 0} if arguments.samples > 1 else {"do_sample": False}
    settings = GenerationConfig(max_new_tokens=arguments.tokens, eos_token_id=stop, pad_token_id=stop, **sampling)
    task = prompts, arguments.samples, settings
    print(f"{len(prompts)} prompts of {sum(map(len, prompts)):,} tokens in all", flush=True)

    model = add_adapter(model, lora_config(model, Lora()), seed=0) if arguments.adapter else model
    our_answers, our_seconds = timed(ours, model, *task, arguments.onednn)
    print(f"{'slurmtune':24} {our_seconds:6.1f} s, {sum(map(len, our_answers)):,} tokens", flush=True)
    model = model.merge_and_unload() if arguments.adapter else model
    functions = {function.__name__: function for function in (generate, generate_static, generate_batch)}
    for peer in arguments.peers:
        name, *sizes = peer.split(":")
        with onednn_linear(model) if arguments.onednn else nullcontext():
            answers, seconds = timed(functions[name], model, *task, *map(int, sizes))
        same = "" if settings.do_sample else f", {sum(map(list.__eq__, answers, our_answers))} answers as ours"
        tokens = sum(map(len, answers))
        print(f"{peer:24} {seconds:6.1f} s, {tokens:,} tokens, ratio {seconds / our_seconds:.2f}{same}", flush=True)


if __name__ == "__main__":
    main()
