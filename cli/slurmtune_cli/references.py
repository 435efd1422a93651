"""What a name stands for in a command that takes runs of this machine and of the cluster."""

import argparse
from contextlib import suppress
from pathlib import Path

from slurmtune_api.kinds import SHORT_NAMES
from slurmtune_cli.cluster import connection
from slurmtune_cli.cluster.base import Cluster, kind_named
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.files import LocalFiles
from slurmtune_cli.cluster.results import Result, choose_fingerprint, find_outcome, fingerprints_in, result_of
from slurmtune_trainer.core.errors import InputError

SUCCEEDED_FILE = "succeeded"  # holds the fingerprint that model.fromRun resolves to; a cluster has it in status
ANY_RUN = "a run here or on the cluster, NAME@FINGERPRINT for an earlier result, or a sweep for its best"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--root", type=Path, default=Path("slurmtune-runs"), help="of runs made here (%(default)s)")
    connection.add_arguments(parser)


def find_result(reference: str, arguments: argparse.Namespace) -> Result:
    return local_result(reference, arguments) or cluster_result(reference, connection.connect(arguments))


def cluster_result(reference: str, cluster: Cluster) -> Result:
    return result_of(cluster, *find_outcome(cluster, reference), reference)


def local_result(reference: str, arguments: argparse.Namespace) -> Result | None:
    """By the run's name, or by the path of its folder. None if the name is for the cluster."""
    if kind_named(reference.rpartition("/")[0]):
        return None
    name, is_earlier, start = (reference, "", "") if Path(reference).is_dir() else reference.partition("@")
    directory = Path(name) if "/" in name else _directory_of(name, arguments)
    if not directory:
        return None
    files, directory = LocalFiles(), directory.absolute()
    if (directory / "recipe.json").exists():
        return Result(reference, files, str(directory))
    if not (fingerprints := fingerprints_in(files, str(directory))):
        problem = "holds no result" if (directory / "logs").is_dir() else "is not the folder of a run"
        raise InputError("ResultNotFound", f"{directory} {problem}. Name the run, such as first or ftr/first")
    if is_earlier:
        return Result(reference, files, str(directory / choose_fingerprint(name, start, fingerprints)))
    if not (mark := directory / SUCCEEDED_FILE).exists():
        known = ", ".join(f"{name}@{one}" for one in fingerprints)
        raise InputError("ResultNotFound", f"{name} did not succeed when it last ran here. Name one of {known}")
    return Result(reference, files, str(directory / mark.read_text(encoding="utf-8")))


def _directory_of(name: str, arguments: argparse.Namespace) -> Path | None:
    if arguments.context or arguments.kubeconfig:
        return None
    namespaces = [arguments.root / arguments.namespace] if arguments.namespace else sorted(arguments.root.glob("[!.]*"))
    if not (found := [path for folder in namespaces if name and (path := folder / name).is_dir()]):
        return None
    rivals = list(map(str, found))
    with suppress(CommandError):  # this machine may have no cluster
        cluster = connection.connect(arguments)
        rivals += [f"{short}/{name}" for short, kind in SHORT_NAMES.items() if cluster.stored(kind, name)]
    if len(rivals) > 1:
        raise InputError("InvalidArguments", f"there is more than one {name}. Write {' or '.join(rivals)}")
    directory: Path = found[0]
    return directory
