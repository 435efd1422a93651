"""Slurm with no Kubernetes: objects are in the caller's store on the shared disk, and commands make the passes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from slurmtune_api.base import Json
from slurmtune_api.kinds import Stored
from slurmtune_api.meta import Resource
from slurmtune_api.profile import SlurmProfile
from slurmtune_cli.cluster.base import Cluster
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.files import Files, LocalFiles
from slurmtune_cli.cluster.secrets import values_in
from slurmtune_cli.output import print_message
from slurmtune_operator.ports import InvalidObjectError, Key
from slurmtune_operator.run.site import Site
from slurmtune_operator.standalone.controller import Controller
from slurmtune_operator.standalone.profile import ProfileError, load_profile, profile_path
from slurmtune_operator.standalone.records import DamagedError, StoreError
from slurmtune_operator.standalone.store import Store, check_namespace, store_folder
from slurmtune_trainer.core.errors import InputError

SLURM_POLL_SECONDS = 5  # as the operator's. All of a user's commands share one pass in that time


class LoginNode(Cluster):
    is_login_node = True

    def __init__(self, namespace: str | None) -> None:
        super().__init__(namespace, [])
        self.where_profiles_go = f"Here every run uses {profile_path()}: copy its settings there."
        with _explained():
            check_namespace(self.namespace)  # `default/` has that namespace's folder, and none of its runs
            self.store = Store(load_profile())
        self.controller = Controller(self.store)
        self._advance(unless_within=0)

    def stored(self, kind: type[Resource], name: str) -> Json | None:
        with _explained():
            try:
                return self.store.get(kind, self.namespace, name)
            except DamagedError:  # enough to delete it
                return {"kind": kind.__name__, "metadata": {"name": name, "namespace": self.namespace}, "spec": {}}

    def documents(self, kind: type[Resource], sweep: str | None = None) -> list[Json]:
        with _explained():
            return self.store.all(kind, self.namespace, sweep)

    def all(self, kind: type[Stored], sweep: str | None = None, *, skip_unreadable: bool = False) -> list[Stored]:
        found = super().all(kind, sweep, skip_unreadable=skip_unreadable)
        for key, problem in self.store.damaged.items():  # the pass has named them
            if (key.kind, key.namespace) == (kind.__name__, self.namespace) and not (sweep or skip_unreadable):
                raise CommandError(problem)
        return found

    def apply(self, document: Json, *, dry_run: bool = False) -> None:
        with _explained():
            if document["kind"] != "Secret":
                self.store.apply(document, self.namespace, dry_run=dry_run)
            elif not dry_run:
                for (name, key), value in values_in(document).items():
                    self.store.put_secret(self.namespace, name, key, value.encode())

    def replace_spec(self, kind: type[Resource], name: str, spec: Json) -> None:
        with _explained():
            self.store.replace_spec(kind, self.namespace, name, spec)

    def edit(self, subject: Resource, changes: Json) -> None:
        with _explained():
            self.store.patch(type(subject), self.namespace, subject.metadata.name, changes)

    def delete(self, kind: type[Resource], name: str) -> None:
        with _explained():
            self.store.delete(kind, self.namespace, name)

    def secret(self, name: str, key: str) -> str:
        with _explained():
            if (value := self.store.secret(self.namespace, name, key)) is None:
                raise CommandError(f"the key {key} of the Secret {name} is not kept here")
        return value.decode(errors="replace")

    def profile(self, name: str) -> SlurmProfile:
        return self.store.profile

    def files(self, site: Site) -> Files:
        return LocalFiles()

    def reaches_files(self, site: Site) -> bool:
        return True

    def advance(self) -> None:
        # A command may follow a run for days. Its passes must not go on with a profile that has been edited.
        with suppress(ProfileError):
            if store_folder(profile := load_profile()) == self.store.records.folder:
                self.store.profile = profile
        self._advance(unless_within=SLURM_POLL_SECONDS)

    def _advance(self, unless_within: float) -> None:
        with _explained():
            for notice in self.controller.advance(unless_within):
                print_message(f"slurmtune: {notice}")

    def _default_namespace(self) -> str:
        return "default"

    def _how_to_repair(self, kind: type[Resource], name: str) -> str:
        return "Submit it again or delete it, or upgrade this command if a newer one wrote it"

    def _parse(self, kind: type[Stored], document: Json) -> Stored:
        if problem := self.store.damaged.get(Key(self.namespace, document["metadata"]["name"], kind.__name__)):
            raise CommandError(problem)
        return super()._parse(kind, document)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ProfileError as error:
        raise InputError("InvalidProfile", str(error)) from None
    except InvalidObjectError as error:
        raise InputError("InvalidManifest", str(error)) from None
    except StoreError as error:
        raise CommandError(str(error)) from None
