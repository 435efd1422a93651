"""How prepare's time and memory grow from 60,000 rows to 600,000, given as one indented JSON array."""

import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from support.stages import Stages

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = Path(__file__).parents[1] / "examples/home-assistant.jsonl"


def measure(count):
    samples = [json.loads(line) for line in SAMPLES.read_text().splitlines()]
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "rows.json")
        with data.open("w") as file:
            for number in range(count):
                row = samples[number % len(samples)]
                file.write(
                    ("," if number else "[") + json.dumps(row | {"query": f"{number}. {row['query']}"}, indent=2)
                )
            file.write("]")
        started = time.process_time()
        summary = Stages(Path(folder), MODEL, data).run("prepare").data
        seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        megabytes = data.stat().st_size / 1e6
    print(
        f"{count:,} rows, {megabytes:.0f} MB, {summary.tokens:,} tokens: {seconds:.0f} CPU seconds, peak {peak:.0f} MiB"
    )
    return seconds


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        small, large = pool.map(measure, [60_000, 600_000])
    print(f"Ten times the rows take {large / small:.1f} times as long.")
