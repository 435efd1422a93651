"""Which cluster a command is meant for."""

import argparse

from slurmtune_cli.cluster.base import Cluster
from slurmtune_cli.cluster.kubectl import Kubectl


def add_arguments(parser: argparse.ArgumentParser, *, with_profile: bool = False) -> None:
    if with_profile:
        parser.add_argument("--profile", default="default", help="the SlurmProfile (%(default)s)")
    parser.add_argument("-n", "--namespace", help="default: that of kubectl's context, or on a login node `default`")
    parser.add_argument("--context", help="kubectl's context")
    parser.add_argument("--kubeconfig", metavar="FILE", help="default: KUBECONFIG, or ~/.kube/config")


def connect(arguments: argparse.Namespace) -> Cluster:
    return Kubectl(arguments)
