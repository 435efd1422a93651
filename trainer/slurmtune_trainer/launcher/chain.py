"""A run with no operator, as `slurmtune render` writes it: each job runs one stage, and submits the next."""

import base64
import json
import math
import os
import subprocess
import sys
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_trainer.launcher.__main__ import launch
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.launcher.ledger import entry_file

_GOES_ON = (Exit.TIME_LIMIT, Exit.GPU_MEMORY_TIGHT)
_KEPT_SLURM_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER")


def main() -> Exit:
    """Standard input has each job that there can be, by its stage and GPUs. The argument is the script itself."""
    chain = json.loads(base64.b64decode(sys.stdin.read()))
    state = json.loads(os.getenv("SLURMTUNE_CHAIN", '{"job": "prepare-0", "hours": 0}'))
    for name, value in chain["environment"].items():
        os.environ[name] = f"{value}:{os.environ[name]}" if name == "PATH" else value
    if missing := [name for name in chain["secrets"] if name not in os.environ]:
        print(f"Export {', '.join(missing)} before sbatch: a script holds no Secret.")
        return Exit.WRONG_INPUT
    order = chain["jobs"][state["job"]]["order"] | {"fingerprint": state.get("fingerprint")}
    order["job"] = f"sbatch-{os.environ['SLURM_JOB_ID']}-{os.getenv('SLURM_RESTART_COUNT', '0')}"
    if order["gpus"] and chain["budget"]:
        order["budgetSeconds"] = (chain["budget"] - state["hours"]) * 3600 / order["gpus"]
    os.environ["SLURMTUNE_ORDER"] = json.dumps(order)
    code = launch(order)

    file = entry_file(Path(order["directory"]), order["job"])
    entry: Message = json.loads(file.read_bytes()) if file.exists() else {"report": {}, "seconds": 0}
    report = entry["report"]
    state["hours"] += order["gpus"] * entry["seconds"] / 3600
    state["fingerprint"] = report.get("fingerprint") or state.get("fingerprint")
    if following := _following(chain, state, order, code, report):
        print(f"Next: {following.partition('-')[0]}. {_submit(chain['jobs'][following], state | {'job': following})}")
    elif code == Exit.DONE and report.get("next") == "done":
        print(f"Done. The results and report.html are in {order['directory']}/{state['fingerprint']}")
    else:
        print(f"Ended: {code.name}. {report.get('message', '')} Submit the script again to go on.")
    return code


def _following(chain: Message, state: Message, order: Message, code: Exit, report: Message) -> str | None:
    if state["hours"] >= (chain["budget"] or math.inf):
        return None
    if code in _GOES_ON and order["stage"] == "train" and (code != Exit.TIME_LIMIT or report.get("usage")):
        return str(state["job"])
    if code != Exit.DONE or report.get("next") == "done":
        return None
    return "train" if report["next"] == "train" else f"evaluate-{report['scoringGpus'] if chain['hasGpus'] else 0}"


def _submit(job: Message, state: Message) -> str:
    # This job's own shape would otherwise leak into the next, through the script's header and Slurm's variables.
    lines = Path(sys.argv[1]).read_text(encoding="utf-8").splitlines(keepends=True)
    script = "".join(line for line in lines if not line.startswith("#SBATCH"))
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("SLURM") or k in _KEPT_SLURM_VARIABLES}
    environment = inherited | {"SLURMTUNE_CHAIN": json.dumps(state)}
    command = ["sbatch", *job["options"]]
    return subprocess.run(command, input=script, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


if __name__ == "__main__":
    raise SystemExit(main())
