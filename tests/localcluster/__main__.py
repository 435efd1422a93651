"""python -m localcluster check | install | up | down | demo | image --image NAME"""

import argparse
import os
import sys

from localcluster import machine
from localcluster.cluster import Cluster
from localcluster.smoke_test import try_image

parser = argparse.ArgumentParser(prog="localcluster")
parser.add_argument("command", choices=["check", "install", "up", "down", "demo", "image"])
parser.add_argument("--image", help="the operator's, as buildah names it")
parser.add_argument("--cluster", help="for down: a name or a pattern, such as what a killed test has left (demo)")
parser.add_argument("--slurm", choices=machine.SUITES, default=os.getenv("SLURM_RELEASE", "24.11"))
arguments = parser.parse_args()

if arguments.command == "down":
    for folder in machine.HOME.glob(f"clusters/{arguments.cluster or 'demo'}"):
        Cluster(folder.name).down()
    sys.exit()
if problem := machine.obstacle():
    sys.exit(problem)
try:
    if arguments.command == "image":
        try_image(arguments.image)
    elif arguments.command != "check":
        machine.install(arguments.slurm)
    if arguments.command in ("up", "demo"):
        cluster = Cluster("demo", arguments.slurm)
        cluster.up()
        cluster.start_operator()
        if arguments.command == "demo":
            from localcluster.demo import on_cluster

            on_cluster(cluster)
        print(f"\nThe cluster is up, and `make down` stops it. To use it:\n\n  source {cluster.folder}/env")
        print("  kubectl get finetuneruns -o wide\n  kubectl explain finetunerun.spec\n  sacct --allusers -X")
        print(f"\nJobs can read and write {cluster.storage}.")
except (machine.ClusterError, TimeoutError) as error:
    sys.exit(str(error))
