"""A user who has none of slurmtune: a new process that runs the code of each model card that it is given."""

import gc
import json
import os
import re
import subprocess
import sys
import traceback
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

TOKENS = [list(range(20, 260, 6))]


@contextmanager
def card_reader():
    """Yields a function from a result's folder to the logits of the model that its card loads."""
    import torch

    command, offline = [sys.executable, "-P", __file__], os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=offline) as process:

        def logits_by_card(folder):
            print(folder, file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline())
            assert "error" not in reply, reply["error"]
            return torch.tensor(reply["logits"])

        yield logits_by_card


def _run_card(folder):
    import torch

    os.chdir(folder)
    code, names = re.search("```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], {}
    loading, start, rest = code.partition("messages =")
    exec(loading, names)
    with torch.no_grad():
        logits = names["model"].float()(input_ids=torch.tensor(TOKENS)).logits
    exec(start + rest.replace("max_new_tokens=256", "max_new_tokens=2"), names)  # a random model never stops
    assert not any(name.startswith("slurmtune") for name in sys.modules)
    return logits.tolist()


if __name__ == "__main__":
    gc.disable()  # collecting takes much of the time of importing torch
    for line in sys.stdin:
        try:
            with redirect_stdout(sys.stderr):
                reply = {"logits": _run_card(line.strip())}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), flush=True)
