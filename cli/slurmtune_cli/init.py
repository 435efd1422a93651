"""On a login node, write a profile from what Slurm says. From then on, commands use Slurm directly."""

import argparse
import asyncio
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from pydantic import ValidationError

from slurmtune_api.base import API_VERSION, describe_error
from slurmtune_api.profile import Storage
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.output import print_message, print_result
from slurmtune_cli.site_survey import (
    GPU_SHARE,
    PREPARE_SHARE,
    Partition,
    Place,
    Survey,
    gpu_share,
    prepare_share,
    survey,
)
from slurmtune_operator.slurm.commands import caller
from slurmtune_operator.slurm.protocol import OutageError
from slurmtune_operator.standalone.profile import profile_path
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.files import write_text

_STANDARD_FOLDERS = ("/usr/local/bin", "/usr/bin", "/bin")
_TRAINER_PACKAGES = ("torch", "transformers", "peft", "trl", "datasets")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--root",
        default="~/slurmtune",
        metavar="DIR",
        help="for runs' files, on storage that all nodes share (%(default)s)",
    )
    parser.add_argument("--offline", action="store_true", help="compute nodes have no network")
    parser.add_argument("--force", action="store_true", help="replace the profile, and keep the old one as .bak")


def execute(arguments: argparse.Namespace) -> int:
    file = profile_path()
    if (exists := os.path.lexists(file)) and not arguments.force:
        raise InputError("ProfileExists", f"there is a profile already, {file}. Edit it, or replace it with --force")
    if not shutil.which("sbatch"):
        raise CommandError("there is no sbatch on PATH. Run this on a login node, with Slurm's module loaded")
    try:
        site = asyncio.run(survey())
    except OutageError as error:
        raise CommandError(str(error)) from error
    if not site.partitions:
        raise CommandError("Slurm shows you no partition with nodes. Ask the cluster's admin")
    root = _root(arguments.root)
    text = "".join(f"{line}\n" for line in _profile(site, root, arguments.offline))
    if exists and file.exists():
        shutil.copyfile(file, file.with_suffix(".yaml.bak"))
    write_text(file.resolve(), text)
    for warning in _warnings(site, root):
        print_message(warning)
    steps = {"slurmtune fetch": "builds the jobs' environment here"} if arguments.offline else {}
    steps["slurmtune doctor" + ("" if site.with_gpus else " --gpus 0")] = "tries it with two short jobs"
    steps |= {"slurmtune fetch FILE": "downloads a manifest's model and data"} if arguments.offline else {}
    steps["slurmtune submit FILE"] = "starts a run"
    lines = [f"Wrote {file}. Read it, and then:", *(f"  {step:26} {effect}" for step, effect in steps.items())]
    print_result({"profile": str(file), "root": root}, arguments.output, "\n".join(lines))
    return 0


def _root(given: str) -> str:
    root = os.path.abspath(os.path.expanduser(given))  # noqa: PTH100, PTH111 (a symlink may be what the nodes share)
    try:
        Storage(root=given and root)  # an unset variable must not stand for this folder
        (own := Path(root.replace("{user}", caller()))).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=own).close()
    except ValidationError as error:
        raise InputError("InvalidArguments", f"--{describe_error(error.errors()[0])}") from None
    except OSError as error:
        raise InputError("InvalidArguments", f"cannot write to {root}: {error.strerror}. Name another --root") from None
    return root


def _warnings(site: Survey, root: str) -> Iterator[str]:
    if site.refusal:
        yield f"Slurm would take none of the jobs that were tried, so check the profile's scheduling. {site.refusal}"
    elif not site.without_gpus:
        yield "No partition takes a job without a GPU, so every job will hold at least one."
    if not site.with_gpus:
        yield "No partition has GPUs. Runs need `resources: {gpus: 0}`."
    if root.startswith(("/tmp/", "/var/tmp/", "/dev/shm/")):
        yield f"All nodes must share {root}, and each usually has its own."


def _profile(site: Survey, root: str, offline: bool) -> Iterator[str]:
    main = site.with_gpus or site.without_gpus or Place(site.partitions[0])
    yield from (f"apiVersion: {API_VERSION}", "kind: SlurmProfile", "metadata: {name: default}", "spec:")
    yield "  storage:"
    yield f"    root: {_text(root)}"
    yield "    # cache: /scratch/{user}/cache  # the environment takes 8 GiB, and models more. Default: under root"
    yield from _placement(site, main)
    yield from _gpus(main.partition)
    yield from _prepare(site, main)
    yield from _runtime()
    yield f"  {'' if offline else '# '}offline: true  # for nodes with no network: see slurmtune fetch --help"


def _placement(site: Survey, main: Place) -> Iterator[str]:
    if site.accounts:
        chosen = main.account or next(iter(site.accounts))
        yield f"  {'' if main.account else '# '}account: {_text(chosen)}  # yours: {_listed(site.accounts)}"
    yield "  scheduling:"
    yield f"    partitions: [{_text(main.partition.name)}]  # {_described(main.partition)}"
    for other in site.partitions:
        if other != main.partition:
            yield f"    #   or {_text(other.name)}: {_described(other)}"
    if names := list(dict.fromkeys(qos for names in site.accounts.values() for qos in names)):
        yield f"    {'' if main.qos else '# '}qos: {_text(main.qos or names[0])}  # yours: {_listed(names)}"


def _gpus(partition: Partition) -> Iterator[str]:
    node = partition.node
    if node.gpus:
        is_uniform = {other.gpu_type for other in partition.nodes if other.gpus} == {node.gpu_type}
        yield "  gpus:"
        yield f"    perNode: {node.gpus}"
        yield f"    type: {_text(node.gpu_type[:64])}" if node.gpu_type and is_uniform else "    # type: H100"
        yield "    # memory: 80Gi  # of one GPU. With it, a model that cannot fit is refused before it queues"
    if (share := gpu_share(node)) != GPU_SHARE:
        yield f"  resources: {_resources(share)}  # these nodes have less than the default"


def _prepare(site: Survey, main: Place) -> Iterator[str]:
    if not (small := site.without_gpus):
        if not site.refusal:
            yield "  minGpus: 1  # no partition takes a job without a GPU"
        return
    scheduling = [f"partitions: [{_text(small.partition.name)}]"] * (small.partition != main.partition)
    scheduling += [f"qos: {_text(small.qos or '')}"] * (small.qos != main.qos)
    share = prepare_share(small.partition.node)
    is_own_share = share != PREPARE_SHARE or gpu_share(main.partition.node) != GPU_SHARE
    if scheduling or is_own_share:
        yield "  prepare:  # jobs with no GPU"
    if scheduling:
        yield f"    scheduling: {{{', '.join(scheduling)}}}"
    if is_own_share:
        yield f"    resources: {_resources(share)}"


def _runtime() -> Iterator[str]:
    yield "  runtime:"
    if all(map(find_spec, _TRAINER_PACKAGES)):
        yield f"    python: {_text(sys.executable)}  # it has the trainer's packages"
    else:
        # The nodes' own python3 is often too old. This one must be on them anyway, for the controller's job.
        yield f"    nodePython: {_text(os.path.realpath(sys.executable))}  # builds the jobs' environment, once"
        yield '    # managed: {cuda: "12.6"}  # for an NVIDIA driver before 580'
    yield "    # image: docker://REGISTRY/NAME:TAG  # or a .sif, in place of python and managed"
    programs = filter(None, map(shutil.which, ("srun", "scontrol", "apptainer")))
    folders = dict.fromkeys(str(Path(program).absolute().parent) for program in programs)
    if own := [folder for folder in folders if folder not in _STANDARD_FOLDERS]:
        yield f"  env: [{{name: PATH, value: {_text(':'.join([*own, '$PATH']))}}}]"


def _described(partition: Partition) -> str:
    kinds = " or ".join(dict.fromkeys(map(str, partition.nodes)))
    limit = "" if partition.time_limit == "infinite" else f", up to {partition.time_limit}"
    return f"{partition.nodes.total()} nodes with {kinds}{limit}{'' if partition.is_up else ', not up'}"


def _resources(share: tuple[int, int]) -> str:
    """Slurm is asked for memory by the CPU, in whole MiB."""
    cpus, memory_mib = share
    return f"{{cpusPerGpu: {cpus}, memoryPerGpu: {max(memory_mib // cpus, 1) * cpus}Mi}}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(_text, names))


def _text(value: str) -> str:
    """Quoted, unless YAML surely reads it as this text."""
    is_plain = re.fullmatch(r"[A-Za-z/][\w./-]*", value, re.ASCII) and value.lower() not in ("true", "false", "null")
    return value if is_plain else json.dumps(value, ensure_ascii=not value.isprintable())
