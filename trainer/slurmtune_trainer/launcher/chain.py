"""A run with no operator, as `slurmtune render` writes it: each job runs one stage, and submits the next."""

import base64
import json
import math
import os
import subprocess
import sys
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_api.search_paths import expand_search_path
from slurmtune_trainer.launcher.__main__ import launch
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.launcher.ledger import entry_file, gpu_hours
from slurmtune_trainer.launcher.supervisor import log

_RESUMABLE = (Exit.TIME_LIMIT, Exit.GPU_MEMORY_TIGHT)
_BUDGET_SPENT = "The budget is spent. To go on, raise budget.gpuHours and render the script again."
_KEPT_SLURM_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER")


def main() -> int:
    """Standard input lists every possible job, by stage and GPU count. The argument is the script's own path."""
    chain = json.loads(base64.b64decode(sys.stdin.read()))
    state = json.loads(os.getenv("SLURMTUNE_CHAIN", '{"job": "prepare-0"}'))
    for name, value in chain["environment"].items():
        os.environ[name] = expand_search_path(name, f"{value}:$PATH" if name == "PATH" else value, os.getenv(name, ""))
    if missing := [name for name in chain["secrets"] if name not in os.environ]:
        log(f"Export {', '.join(missing)} before sbatch: a script holds no Secret.")
        return Exit.WRONG_INPUT
    spec = chain["jobs"][state["job"]]["order"] | {"fingerprint": state.get("fingerprint")}
    spec["job"] = f"sbatch-{os.environ['SLURM_JOB_ID']}-{os.getenv('SLURM_RESTART_COUNT', '0')}"
    directory, budget = Path(spec["directory"]), chain["budget"] or math.inf
    if spec["gpus"] and chain["budget"]:
        # From the ledger, which also has the jobs that Slurm requeued, and those of earlier submissions.
        spec["budgetSeconds"] = (budget - gpu_hours(directory, spec["fingerprint"])) * 3600 / spec["gpus"]
        if spec["budgetSeconds"] <= 0:
            log(_BUDGET_SPENT)
            return Exit.BUDGET_SPENT
    os.environ["SLURMTUNE_ORDER"] = json.dumps(spec)
    code = launch(spec)

    file = entry_file(directory, spec["job"])
    report: Message = json.loads(file.read_bytes())["report"] if file.exists() else {}
    if code == Exit.DONE and not report.get("next"):  # the ledger's last entry could not be written
        code = Exit.DISK_FULL
    state["fingerprint"] = report.get("fingerprint") or state.get("fingerprint")
    if code == Exit.DONE and report.get("next") == "done":
        has_failed = report.get("reason") == "GateFailed"
        outcome = "The gate failed" if has_failed else "Done"
        log(f"{outcome}. The results are in {directory / state['fingerprint']}")
        return int(has_failed)
    next_job = _next_job(chain, state, spec, code, report)
    is_free = next_job == "evaluate-0"  # grading, merging and pushing
    if code == Exit.BUDGET_SPENT or (gpu_hours(directory, state["fingerprint"]) >= budget and not is_free):
        log(_BUDGET_SPENT)
        return Exit.BUDGET_SPENT
    if next_job:
        log(f"Next: {next_job.partition('-')[0]}. {_submit(chain['jobs'][next_job], state | {'job': next_job})}")
    else:
        log(f"Ended: {code.name}. {report.get('message', '')} Submit the script again to go on.")
    return code


def _next_job(chain: Message, state: Message, spec: Message, code: Exit, report: Message) -> str | None:
    if code in _RESUMABLE and spec["stage"] == "train" and (code != Exit.TIME_LIMIT or report.get("usage")):
        return str(state["job"])
    if code != Exit.DONE:
        return None
    return "train" if report["next"] == "train" else f"evaluate-{report['scoringGpus'] if chain['hasGpus'] else 0}"


def _submit(job: Message, state: Message) -> str:
    # This job's resource requests would otherwise leak into the next, through #SBATCH lines and SLURM_* variables.
    lines = Path(sys.argv[1]).read_text(encoding="utf-8").splitlines(keepends=True)
    script = "".join(line for line in lines if not line.startswith("#SBATCH"))
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("SLURM") or k in _KEPT_SLURM_VARIABLES}
    environment = inherited | {"SLURMTUNE_CHAIN": json.dumps(state)}
    command = ["sbatch", *job["options"]]
    return subprocess.run(command, input=script, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


if __name__ == "__main__":
    raise SystemExit(main())
