"""What the commands ask of a cluster: its runs, sweeps and endpoints, and its files."""

import shlex
import time
from abc import ABC, abstractmethod
from copy import copy
from functools import cached_property
from typing import Self, TypeVar

from pydantic import ValidationError

from slurmtune_api.base import Json, describe_error
from slurmtune_api.kinds import SHORT_NAMES, Subject, Workload, read_stored
from slurmtune_api.meta import Resource
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import Note
from slurmtune_api.sweep import FineTuneSweep
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.files import Files
from slurmtune_cli.output import print_message
from slurmtune_operator.run.site import Site
from slurmtune_trainer.core.errors import InputError

KINDS = tuple(SHORT_NAMES.values())
ANY_KIND = "a run, sweep or endpoint. Where they share a name: fts/NAME or fte/NAME"
POLL_SECONDS = 2
_Found = TypeVar("_Found", bound=Resource)


def noun(kind: type[Resource]) -> str:
    return kind.__name__.removeprefix("FineTune").removeprefix("Slurm").lower()


def kind_named(word: str) -> type[Subject] | None:
    spellings = {kind: (short, kind.plural(), kind.__name__.lower()) for short, kind in SHORT_NAMES.items()}
    return next((kind for kind, words in spellings.items() if word.lower() in words), None)


class Cluster(ABC):
    """One namespace of a cluster."""

    is_login_node = False
    """Whether this machine is part of the cluster, with no operator."""
    where_profiles_go: str

    def __init__(self, namespace: str | None, flags: list[str]) -> None:
        self._namespace = namespace
        self.flags = [*flags, *([f"--namespace={namespace}"] if namespace else [])]
        """What another command needs to reach the same place."""

    @abstractmethod
    def stored(self, kind: type[Resource], name: str) -> Json | None:
        """As the cluster has it, readable or not."""

    @abstractmethod
    def documents(self, kind: type[Resource], sweep: str | None = None) -> list[Json]: ...

    @abstractmethod
    def apply(self, document: Json, *, dry_run: bool = False) -> None: ...

    @abstractmethod
    def replace_spec(self, kind: type[Resource], name: str, spec: Json) -> None: ...

    @abstractmethod
    def edit(self, subject: Resource, changes: Json) -> None:
        """None removes a field."""

    @abstractmethod
    def delete(self, kind: type[Resource], name: str) -> None:
        """It stays until its jobs have ended. One that is not there is no error."""

    @abstractmethod
    def secret(self, name: str, key: str) -> str: ...

    @abstractmethod
    def profile(self, name: str) -> SlurmProfile: ...

    @abstractmethod
    def files(self, site: Site) -> Files: ...

    @abstractmethod
    def reaches_files(self, site: Site) -> bool: ...

    @abstractmethod
    def advance(self) -> None:
        """Reconciles what is due, where no operator does."""

    @abstractmethod
    def _default_namespace(self) -> str: ...

    @abstractmethod
    def _how_to_repair(self, kind: type[Resource], name: str) -> str:
        """Advice on an object that cannot be read."""

    @cached_property
    def namespace(self) -> str:
        return self._namespace or self._default_namespace()

    def within(self, namespace: str | None) -> Self:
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

    def pause(self, seconds: float | None = None) -> None:
        """Between two looks at the same object."""
        time.sleep(POLL_SECONDS if seconds is None else min(seconds, POLL_SECONDS))
        self.advance()

    def site(self, profile: str) -> Site:
        site = Site.named(self.namespace, "any", profile, self.profile(profile))
        if isinstance(site, Note):
            raise InputError(site.reason, site.message)
        return site

    def files_of(self, run: Workload) -> Files:
        return self.files(self.site(run.spec.profile))

    def get(self, kind: type[_Found], name: str) -> _Found | None:
        return self._parse(kind, found) if (found := self.stored(kind, name)) else None

    def find(self, name: str, *kinds: type[Subject]) -> Subject:
        """By KIND/NAME, as in fts/rates, or by its name alone as the first of `kinds` that has it."""
        word, _, name = name.rpartition("/")
        named = [kind] if (kind := kind_named(word)) else []
        if word and not set(named) & set(kinds):
            usable = ", ".join(f"{short}/NAME" for short, kind in SHORT_NAMES.items() if kind in kinds)
            raise InputError("UnknownKind", f"this command takes NAME or {usable}")
        for kind in named or kinds:
            if found := self.stored(kind, name):
                return self._parse(kind, found)
        for kind in KINDS:
            if kind not in kinds and self.stored(kind, name):
                runs = f". Its runs: {self._names(FineTuneRun, name)}" if kind is FineTuneSweep else ""
                takes = " or ".join(map(noun, kinds))
                raise InputError("UnknownKind", f"this command takes a {takes}, not the {noun(kind)} {name}{runs}")
        first = (named or kinds)[0]
        problem = f"there is no {noun(first)} {name} in the namespace {self.namespace}"
        raise InputError("RunNotFound", f"{problem}. It has: {self._names(first)}")

    def find_only(self, reference: str) -> Subject:
        """For a command that stops work, and so must not guess the kind. It also takes an unreadable object."""
        word, _, name = reference.rpartition("/")
        found = {short: one for short, kind in SHORT_NAMES.items() if (one := self.stored(kind, name))}
        found = {short: one for short, one in found.items() if not word or SHORT_NAMES[short] is kind_named(word)}
        if len(found) > 1:
            choices = " or ".join(f"{short}/{name}" for short in found)
            raise InputError("InvalidArguments", f"there is more than one {name}. Write {choices}")
        for short, document in found.items():
            return read_stored(SHORT_NAMES[short], document)
        return self.find(reference, *KINDS)  # says what there is

    def again(self, subject: _Found) -> _Found:
        if not (found := self.stored(type(subject), subject.metadata.name)):
            raise CommandError(f"{subject.metadata.name} has been deleted")
        return self._parse(type(subject), found)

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
        for document in self.documents(kind, sweep):
            try:
                readable.append(self._parse(kind, document))
            except CommandError as error:
                if not (skip_unreadable or sweep):
                    raise
                print_message(f"Skipped: {error}")
        return readable

    def wait_until_gone(self, subject: Resource, seconds: float) -> None:
        """By its uid, since a sweep may make a new run of that name."""
        name, deadline = subject.metadata.name, time.monotonic() + seconds
        while (found := self.stored(type(subject), name)) and found["metadata"].get("uid") == subject.metadata.uid:
            if time.monotonic() > deadline:
                raise CommandError(f"{name} is still there, since its job has yet to end. It goes once that has")
            self.pause()

    def _names(self, kind: type[Resource], sweep: str | None = None) -> str:
        return ", ".join(document["metadata"]["name"] for document in self.documents(kind, sweep)[:10]) or "none"

    def _parse(self, kind: type[_Found], document: Json) -> _Found:
        try:
            return kind.model_validate(document)
        except ValidationError as error:
            name, cause = document["metadata"]["name"], describe_error(error.errors()[0])
            advice = self._how_to_repair(kind, name)
            raise CommandError(f"the {noun(kind)} {name} is unreadable ({cause}). {advice}") from None
