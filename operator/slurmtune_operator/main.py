"""The `slurmtune-operator` command."""

import argparse
import asyncio
import logging
import sys
from importlib.util import find_spec


def parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(
        prog="slurmtune-operator",
        description="Turns FineTuneRuns into Slurm jobs. Follows KUBECONFIG, or else the Pod's service account.",
    )
    options.add_argument("--poll-seconds", type=float, default=5, help="between looks at Slurm (%(default)s)")
    options.add_argument("--lease-seconds", type=int, default=15, help="until a dead leader is replaced (%(default)s)")
    options.add_argument("--liveness", metavar="URL", help="serve a probe, such as http://127.0.0.1:8080/healthz")
    options.add_argument("--verbose", action="store_true", help="log kopf's and the clients' details too")
    return options


def main() -> None:
    options = parser().parse_args()
    if options.poll_seconds <= 0 or options.lease_seconds < 3:
        parser().error("--poll-seconds must be above 0, and --lease-seconds at least 3")
    if not find_spec("kopf"):
        sys.exit("slurmtune-operator needs the operator extra: in slurmtune's folder, pip install '.[operator]'")
    from slurmtune_operator.service import serve

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    for library in ("kopf", "aiohttp", "httpx2"):
        logging.getLogger(library).setLevel(logging.DEBUG if options.verbose else logging.WARNING)
    asyncio.run(serve(options.poll_seconds, options.lease_seconds, options.liveness))
