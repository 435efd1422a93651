"""Answers to 200 prompts by a base model and by its adapter: slurmtune's decoding beside batched `generate`."""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from transformers import GenerationConfig

import workloads
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.engine.generation import generate
from slurmtune_trainer.metrics.evaluator import evaluation_engine
from slurmtune_trainer.modeling.loading import load_base
from slurmtune_trainer.modeling.lora import load_adapter
from support.stages import Stages

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def plain(model, tokenizer, prompts, stop, limit, batch):
    """Left-padded batches, as a script would do it. Sorted by length, which most scripts do not."""
    end, answers = tokenizer.convert_tokens_to_ids(stop), {}
    settings = GenerationConfig(do_sample=False, max_new_tokens=limit, eos_token_id=end, pad_token_id=end)
    by_length = sorted(prompts, key=len)
    for first in range(0, len(by_length), batch):
        own = by_length[first : first + batch]
        inputs = tokenizer(own, add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt")
        written = model.generate(**inputs.to(DEVICE), generation_config=settings)[:, inputs.input_ids.shape[1] :]
        for prompt, tokens in zip(own, written.tolist(), strict=True):
            answers[prompt] = tokens[: tokens.index(end) + 1] if end in tokens else tokens
    return [answers[prompt] for prompt in prompts]


def ours(model, tokenizer, prompts, stop, limit, without=None):
    """With the parity check at start-up."""
    engine = evaluation_engine(model)
    engine.configure([optimization for optimization in engine.optimizations if optimization != without])
    with torch.inference_mode():
        answers = [written.answer for written in generate(engine, tokenizer, prompts, stop, limit, lambda: None)]
    engine.close()
    return answers


def timed(work, *arguments):
    began = time.perf_counter()
    return work(*arguments), time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=Path, help="any file that slurmtune reads, in place of XLAM")
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=24, help="the most in an answer")
    parser.add_argument("--batch", type=int, default=200 if DEVICE.type == "cuda" else 32, help="of plain generate")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        job_spec = {"hardware": {"gpus": int(DEVICE.type == "cuda")}, "gpus": int(DEVICE.type == "cuda")}
        training = {"maxSteps": 8, "batchSize": 4, "learningRate": 1e-3}
        stages = Stages(
            Path(folder),
            workloads.SMOLLM2,
            arguments.rows or workloads.xlam_rows(Path(folder, "rows.jsonl")),
            job_spec | {"cpus_per_rank": None},
            training=training,
            data={"holdoutRows": 0},
        )
        adapter, prepared = stages.train(), stages.workspace.load_prepared()
        tokens = TokenizedData(Path(prepared.tokens_path))
        questions = [tokens.row(int(row)).question for row in tokens.train_rows[: arguments.prompts]]
        tokenizer, prompts = tokens.tokenizer(False), [question.prompt for question in questions]
        limit = arguments.tokens
        task, totals = (tokenizer, prompts, tokens.contents.stop_token, limit), Counter()
        length = sum(len(tokenizer.encode(prompt)) for prompt in prompts)
        print(f"{len(prompts)} prompts of {length:,} tokens in all, and answers of up to {limit}")
        model = load_base(prepared.start.model, prepared.recipe, DEVICE)
        for side in ("base", "tuned"):
            model = load_adapter(model, adapter) if side == "tuned" else model
            found = {"slurmtune": timed(ours, model, *task)}
            if DEVICE.type == "cpu":
                found["without oneDNN"] = timed(ours, model, *task, "oneDnn")
            merged = model.merge_and_unload() if side == "tuned" else model  # as a careful script would
            found["generate"] = timed(plain, merged, *task, arguments.batch)
            for name, (answers, seconds) in found.items():
                totals[name] += seconds
                same, length = sum(map(list.__eq__, answers, found["generate"][0])), sum(map(len, answers))
                print(
                    f"{side:6} {name:15} {seconds:5.0f} s, {length:,} tokens, {same} answers as generate's", flush=True
                )
        for name, seconds in totals.items():
            print(f"both   {name:15} {seconds:5.0f} s, ratio {totals['generate'] / seconds:.2f}")


if __name__ == "__main__":
    main()
