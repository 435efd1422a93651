"""Kubernetes through kubectl, which the user already has, with whatever login it needs."""

import argparse
import json
import subprocess
from functools import cached_property
from typing import Any

from slurmtune_api.exits import Exit
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.run import FineTuneRun
from slurmtune_trainer.errors import InputError, StageError

RUNS, PROFILES = "finetuneruns.slurmtune.dev", "slurmprofiles.slurmtune.dev"
POLL_SECONDS = 2
_NO_CONNECTION = ("Unable to connect", "connection refused", "was refused", "no such host", "deadline exceeded")


class CommandError(StageError):
    """Nothing is wrong with the input, but the command cannot do its work."""

    def __init__(self, message: str) -> None:
        super().__init__(Exit.CRASHED, message)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--namespace", help="default: that of kubectl's context")
    parser.add_argument("--context", help="kubectl's context")
    parser.add_argument("--kubeconfig", metavar="FILE", help="default: KUBECONFIG, or ~/.kube/config")


class Kubectl:
    def __init__(self, arguments: argparse.Namespace) -> None:
        given = {name: getattr(arguments, name) for name in ("context", "kubeconfig")}
        self.command = ["kubectl", *(f"--{name}={value}" for name, value in given.items() if value)]
        self._namespace: str | None = arguments.namespace

    @cached_property
    def namespace(self) -> str:
        if self._namespace:
            return self._namespace
        return self._output("config", "view", "--minify", "--output=jsonpath={..namespace}") or "default"

    def run(self, name: str) -> FineTuneRun:
        if not (found := self._get(RUNS, name)):
            others = ", ".join(run.metadata.name for run in self.runs()[:10]) or "none"
            raise InputError(
                "RunNotFound", f"there is no run {name} in the namespace {self.namespace}. It has: {others}"
            )
        return FineTuneRun.model_validate(found)

    def runs(self) -> list[FineTuneRun]:
        return list(map(FineTuneRun.model_validate, json.loads(self("get", RUNS, "--output=json"))["items"]))

    def profile(self, name: str) -> SlurmProfile:
        if not (found := self._get(PROFILES, name)):
            raise InputError("ProfileNotFound", f"there is no SlurmProfile {name}. See kubectl get slurmprofiles")
        return SlurmProfile.model_validate(found)

    def _get(self, kind: str, name: str) -> Any:
        return json.loads(self("get", kind, "--ignore-not-found", "--output=json", "--", name) or "null")

    def __call__(self, *arguments: str, text: str | None = None) -> str:
        return self._output(f"--namespace={self.namespace}", "--request-timeout=30s", *arguments, text=text)

    def _output(self, *arguments: str, text: str | None = None) -> str:
        try:
            done = subprocess.run([*self.command, *arguments], input=text, capture_output=True, encoding="utf-8")
        except FileNotFoundError:
            raise CommandError("this needs kubectl on PATH") from None
        if not done.returncode:
            return done.stdout
        said = (done.stderr.strip().splitlines() or [f"kubectl exited with {done.returncode}"])[-1]
        if "doesn't have a resource type" in said:
            raise CommandError("slurmtune is not installed on this cluster. Check kubectl's context")
        is_away = any(words in said for words in _NO_CONNECTION)
        raise CommandError(f"{'cannot reach Kubernetes' if is_away else 'kubectl'}: {said.removeprefix('error: ')}")
