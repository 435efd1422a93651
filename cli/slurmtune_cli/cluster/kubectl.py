"""Kubernetes through kubectl, which the user already has, with whatever login it needs."""

import argparse
import json
import shlex
import subprocess
from base64 import b64decode
from copy import copy
from functools import cached_property
from typing import Any, TypeVar

from pydantic import ValidationError

from slurmtune_api.base import GROUP, Json, describe_error
from slurmtune_api.exits import Exit
from slurmtune_api.kinds import SHORT_NAMES, Subject
from slurmtune_api.meta import Resource
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import SWEEP_LABEL, FineTuneSweep
from slurmtune_cli.output import print_message
from slurmtune_trainer.core.errors import InputError, StageError

RUNS = f"finetuneruns.{GROUP}"
KINDS = tuple(SHORT_NAMES.values())
ANY_KIND = "a run, sweep or endpoint. Where they share a name: fts/NAME or fte/NAME"
_Found = TypeVar("_Found", bound=Resource)
POLL_SECONDS = 2
_NO_CONNECTION = ["Unable to connect", "connection refused", "was refused", "no such host", "deadline exceeded"]
_NO_CONNECTION += ["connection reset", "unexpected EOF", "ServiceUnavailable", "TooManyRequests"]


class CommandError(StageError):
    """Nothing is wrong with the input, but the command cannot do its work."""

    def __init__(self, message: str) -> None:
        super().__init__(Exit.CRASHED, message)


class UnreachableError(CommandError):
    """Kubernetes does not answer, which may pass."""


def add_arguments(parser: argparse.ArgumentParser, *, with_profile: bool = False) -> None:
    if with_profile:
        parser.add_argument("--profile", default="default", help="the SlurmProfile (%(default)s)")
    parser.add_argument("-n", "--namespace", help="default: that of kubectl's context")
    parser.add_argument("--context", help="kubectl's context")
    parser.add_argument("--kubeconfig", metavar="FILE", help="default: KUBECONFIG, or ~/.kube/config")


def _noun(kind: type[Resource]) -> str:
    return kind.__name__.removeprefix("FineTune").removeprefix("Slurm").lower()


def _parse(kind: type[_Found], document: Any) -> _Found:
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        name, cause = document["metadata"]["name"], describe_error(error.errors()[0])
        raise CommandError(
            f"the {_noun(kind)} {name} is unreadable ({cause}). Correct it with kubectl edit {kind.plural()} {name}, "
            "or upgrade this command if the operator is newer"
        ) from None


def _last_error(stderr: str) -> str:
    """Log lines may come before it, and its details after."""
    lines = stderr.strip().splitlines()
    starts = [place for place, line in enumerate(lines) if line.startswith(("error: ", "Error from server", "The "))]
    return " ".join(lines[starts[-1] if starts else -1 :])


class Kubectl:
    def __init__(self, arguments: argparse.Namespace) -> None:
        given = {name: getattr(arguments, name) for name in ("context", "kubeconfig")}
        self.command = ["kubectl", *(f"--{name}={value}" for name, value in given.items() if value)]
        self._namespace: str | None = arguments.namespace
        self.flags = [*self.command[1:], *([f"--namespace={self._namespace}"] if self._namespace else [])]
        """What another command needs to reach the same place."""

    @cached_property
    def namespace(self) -> str:
        if self._namespace:
            return self._namespace
        return self._output("config", "view", "--minify", "--output=jsonpath={..namespace}") or "default"

    def within(self, namespace: str | None) -> "Kubectl":
        """For a document that may name its namespace."""
        if namespace and self._namespace not in (None, namespace):
            raise InputError("InvalidArguments", f"the file names the namespace {namespace}, not {self._namespace}")
        other = copy(self)
        if namespace and namespace != self.namespace:
            other.namespace, other.flags = namespace, [*self.flags, f"--namespace={namespace}"]
        return other

    def hint(self, *words: str) -> str:
        """A command line for the user to go on with."""
        return shlex.join(["slurmtune", *words, *self.flags])

    def get(self, kind: type[_Found], name: str) -> _Found | None:
        return _parse(kind, found) if (found := self._get(kind, name)) else None

    def stored(self, kind: type[Resource], name: str) -> Json | None:
        """As the cluster has it, readable or not."""
        found: Json | None = self._get(kind, name)
        return found

    def apply(self, document: Json, *, dry_run: bool = False) -> None:
        self("apply", *["--dry-run=server"] * dry_run, "--filename=-", text=json.dumps(document, default=str))

    def replace_spec(self, kind: type[Resource], name: str, spec: Json) -> None:
        self._patch(kind, name, "json", [{"op": "replace", "path": "/spec", "value": spec}])

    def edit(self, subject: Resource, changes: Json) -> None:
        """None removes a field."""
        self._patch(type(subject), subject.metadata.name, "merge", changes)

    def _patch(self, kind: type[Resource], name: str, how: str, patch: object) -> None:
        # Through a pipe, since other users of this machine can read a command line.
        flags = [f"--type={how}", "--patch-file=/dev/stdin"]
        self("patch", f"{kind.plural()}.{GROUP}", *flags, "--", name, text=json.dumps(patch, default=str))

    def secret(self, name: str, key: str) -> str:
        found = json.loads(self("get", "secret", "--ignore-not-found", "--output=json", "--", name) or "{}")
        if key not in found.get("data", {}):
            raise CommandError(f"there is no Secret {name} with the key {key} in the namespace {self.namespace}")
        return b64decode(found["data"][key]).decode(errors="replace")

    def find(self, name: str, *kinds: type[Subject]) -> Subject:
        """By KIND/NAME, as in fts/rates, or by its name alone as the first of `kinds` that has it."""
        word, _, name = name.rpartition("/")
        named = [k for short, k in SHORT_NAMES.items() if word.lower() in (short, k.plural(), k.__name__.lower())]
        if word and not set(named) & set(kinds):
            usable = ", ".join(f"{short}/NAME" for short, kind in SHORT_NAMES.items() if kind in kinds)
            raise InputError("UnknownKind", f"this command takes NAME or {usable}")
        for kind in named or kinds:
            if found := self._get(kind, name):
                return _parse(kind, found)
        for kind in KINDS:
            if kind not in kinds and self._get(kind, name):
                runs = f". Its runs: {self._names(FineTuneRun, name)}" if kind is FineTuneSweep else ""
                takes = " or ".join(map(_noun, kinds))
                raise InputError("UnknownKind", f"this command takes a {takes}, not the {_noun(kind)} {name}{runs}")
        first = (named or kinds)[0]
        problem = f"there is no {_noun(first)} {name} in the namespace {self.namespace}"
        raise InputError("RunNotFound", f"{problem}. It has: {self._names(first)}")

    def again(self, subject: _Found) -> _Found:
        if not (found := self._get(type(subject), subject.metadata.name)):
            raise CommandError(f"{subject.metadata.name} has been deleted")
        return _parse(type(subject), found)

    def run(self, name: str) -> FineTuneRun:
        """The run of that name, or the best run of that sweep."""
        found = self.find(name, FineTuneRun, FineTuneSweep)
        if isinstance(found, FineTuneSweep):
            if not found.status.best:
                raise CommandError(f"the sweep {found.metadata.name} has no best run yet")
            found = self.find(found.status.best, FineTuneRun)
        assert isinstance(found, FineTuneRun)
        return found

    def all(self, kind: type[_Found], sweep: str | None = None, *, skip_unreadable: bool = False) -> list[_Found]:
        """Fails on an unreadable object, since gc must know what each needs. A sweep's runs are only shown, so there
        it is named and skipped."""
        readable = []
        for document in self._list(kind, sweep):
            try:
                readable.append(_parse(kind, document))
            except CommandError as error:
                if not (skip_unreadable or sweep):
                    raise
                print_message(f"Skipped: {error}")
        return readable

    def profile(self, name: str) -> SlurmProfile:
        if not (found := self._get(SlurmProfile, name)):
            raise InputError("ProfileNotFound", f"there is no SlurmProfile {name}. See kubectl get slurmprofiles")
        return _parse(SlurmProfile, found)

    def _names(self, kind: type[Resource], sweep: str | None = None) -> str:
        return ", ".join(document["metadata"]["name"] for document in self._list(kind, sweep)[:10]) or "none"

    def _list(self, kind: type[Resource], sweep: str | None) -> Any:
        only = [f"--selector={SWEEP_LABEL}={sweep}"] if sweep else []
        return json.loads(self("get", f"{kind.plural()}.{GROUP}", *only, "--output=json"))["items"]

    def _get(self, kind: type[Resource], name: str) -> Any:
        found = self("get", f"{kind.plural()}.{GROUP}", "--ignore-not-found", "--output=json", "--", name)
        return json.loads(found or "null")

    def __call__(self, *arguments: str, text: str | None = None) -> str:
        return self._output(f"--namespace={self.namespace}", "--request-timeout=30s", *arguments, text=text)

    def _output(self, *arguments: str, text: str | None = None) -> str:
        try:
            done = subprocess.run([*self.command, *arguments], input=text, capture_output=True, encoding="utf-8")
        except FileNotFoundError:
            raise CommandError("this needs kubectl on PATH") from None
        if not done.returncode:
            return done.stdout
        error = _last_error(done.stderr) or f"kubectl exited with {done.returncode}"
        if "doesn't have a resource type" in error:
            raise CommandError("slurmtune is not installed on this cluster. Check kubectl's context")
        if any(words in error for words in _NO_CONNECTION):
            raise UnreachableError(f"cannot reach Kubernetes: {error.removeprefix('error: ')}")
        raise CommandError(f"kubectl: {error.removeprefix('error: ')}")
