"""The peak memory of each stage of a prediction, for 20,000 rows and for 200,000. The model is tiny, so rows show."""

import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from support.predictions import prediction
from support.tiny import CITIES, make_model


def measure(folder, stage, fingerprint):
    stages = prediction(folder, folder.parent / "model", folder / "rows.jsonl", limit=1)
    started, stages.fingerprint = time.process_time(), fingerprint
    report = stages.run(stage)
    seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    print(f"{report.data.rows:,} rows, {stage}: {seconds:.0f} CPU seconds, peak {peak:.0f} MiB", flush=True)
    return report.fingerprint


if __name__ == "__main__":
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as root, pool:
        pool.submit(make_model, Path(root, "model")).result()
        for count in (20_000, 200_000):
            (folder := Path(root, str(count))).mkdir()
            with (folder / "rows.jsonl").open("w") as file:
                for number in range(count):
                    row = {"id": number, "prompt": f"{CITIES[number % 7]} {number}", "notes": f"{number:>1000}"}
                    file.write(json.dumps(row) + "\n")
            pool.submit(measure, folder, "train", pool.submit(measure, folder, "prepare", None).result()).result()
