"""The `slurmtune-operator` command."""

import argparse
import asyncio
import logging
import signal
import sys
from importlib.metadata import version
from importlib.util import find_spec


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isdigit()):
        raise argparse.ArgumentTypeError("must be an address such as 127.0.0.1:9090")
    return host.strip("[]"), int(port)


def parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(
        prog="slurmtune-operator",
        description="Turns FineTuneRuns into Slurm jobs. Follows KUBECONFIG, or else the Pod's service account.",
    )
    options.add_argument("--poll-seconds", type=float, default=5, help="between looks at Slurm (%(default)s)")
    options.add_argument("--lease-seconds", type=int, default=15, help="until a dead leader is replaced (%(default)s)")
    options.add_argument("--liveness", metavar="URL", help="serve a probe, such as http://127.0.0.1:8080/healthz")
    options.add_argument("--metrics", metavar="HOST:PORT", type=_address, help="serve Prometheus's metrics there")
    options.add_argument("--namespace", action="append", default=[], help="watch only this one; may be repeated")
    options.add_argument("--version", action="store_true", help="print the version, once all its parts have loaded")
    options.add_argument("--verbose", action="store_true", help="log kopf's and the clients' details too")
    return options


def main() -> None:
    # Linux drops an unhandled SIGTERM to a container's first process, and kopf handles it only once it has started.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    options = parser().parse_args()
    if options.poll_seconds <= 0 or options.lease_seconds < 3:
        parser().error("--poll-seconds must be above 0, and --lease-seconds at least 3")
    if not find_spec("kopf"):
        sys.exit("slurmtune-operator needs the operator extra: in slurmtune's folder, pip install '.[operator]'")
    from slurmtune_operator.service import Options, serve

    if options.version:
        print(version("slurmtune"))
        return
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    for library in ("kopf", "aiohttp", "httpx2"):
        logging.getLogger(library).setLevel(logging.DEBUG if options.verbose else logging.WARNING)
    chosen = Options(options.poll_seconds, options.lease_seconds, options.namespace, options.liveness, options.metrics)
    asyncio.run(serve(chosen))
