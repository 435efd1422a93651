"""Which cluster a command is meant for."""

import argparse
import os

from slurmtune_cli.cluster.base import Cluster
from slurmtune_cli.cluster.kubectl import Kubectl
from slurmtune_cli.cluster.login_node import LoginNode
from slurmtune_operator.standalone.profile import profile_path


def add_arguments(parser: argparse.ArgumentParser, *, with_profile: bool = False) -> None:
    if with_profile:
        parser.add_argument("--profile", default="default", help="the SlurmProfile (%(default)s)")
    parser.add_argument("-n", "--namespace", help="default: that of kubectl's context, or on a login node `default`")
    parser.add_argument("--context", help="kubectl's context. It means Kubernetes, also on a login node")
    parser.add_argument("--kubeconfig", metavar="FILE", help="default: KUBECONFIG, or ~/.kube/config")


def connect(arguments: argparse.Namespace) -> Cluster:
    """Slurm itself while there is a profile file, unless a flag names Kubernetes. A command connects once."""
    if "cluster" not in arguments:
        is_kubernetes = arguments.context or arguments.kubeconfig or not os.path.lexists(profile_path())
        arguments.cluster = Kubectl(arguments) if is_kubernetes else LoginNode(arguments.namespace)
    cluster: Cluster = arguments.cluster
    return cluster
