"""Puts a manifest's documents on the cluster, with the files that they name."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from slurmtune_api.base import Json
from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.kinds import SHORT_NAMES, Subject
from slurmtune_api.recipe import Recipe
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import FineTuneSweep
from slurmtune_api.units import format_size
from slurmtune_cli.cluster import secrets
from slurmtune_cli.cluster.base import Cluster
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.follow import needed_runs
from slurmtune_cli.cluster.push import Upload, push
from slurmtune_cli.cluster.rerun import request_rerun
from slurmtune_cli.cluster.shared_disk import is_private, is_worth_linking, link
from slurmtune_cli.cluster.uploads import with_paths_placed
from slurmtune_cli.manifest import ManifestError, points_of, refuse_foreign_settings, validated

_KINDS = {kind.__name__: kind for kind in SHORT_NAMES.values()}
Say = Callable[[str], None]
_Placed = tuple[Cluster, Json]


@dataclass(eq=False)
class Submitted:
    cluster: Cluster
    """In the subject's namespace."""
    document: Json
    subject: Subject
    runs: list[str]
    """The names of the runs that it is, or makes."""

    def needs(self, other: "Submitted") -> bool:
        is_near = self.cluster.namespace == other.cluster.namespace
        return is_near and not set(needed_runs(self.subject)).isdisjoint(other.runs)


def submit(cluster: Cluster, documents: list[Json], file: Path, say: Say) -> list[Submitted]:
    """Returns the runs, sweeps and endpoints, each after those it needs. If one is wrong, none is applied.

    Relative paths start from the folder of `file`, which is otherwise only named in messages.
    """
    if not (own := [one for one in documents if one.get("kind") in list(_KINDS)]):
        refuse_foreign_settings(documents, file)
        raise ManifestError(f"{file} must hold a document with `kind: FineTuneRun`, FineTuneSweep or FineTuneEndpoint")
    entries = _in_order([_checked(cluster, one, file) for one in own], file)
    others = [one for one in documents if one.get("kind") not in (*_KINDS, "SlurmProfile")]
    if any(one.get("kind") == "SlurmProfile" for one in documents):
        say(f"The SlurmProfile is left out. {cluster.where_profiles_go}")
    other_places = [(cluster.within(_namespace(one)), one) for one in others]
    if cluster.is_login_node:
        other_places = _secrets(entries, other_places, file, say)
    pushed: dict[tuple[str, str, Upload], str] = {}
    for entry in entries:
        entry.document = _with_files_pushed(entry, file.absolute().parent, pushed, say)
    for place, document in [*other_places, *((entry.cluster, entry.document) for entry in entries)]:
        place.apply(document, dry_run=True)
    for place, document in other_places:
        place.apply(document)
    retrained: list[Submitted] = []
    for entry in entries:
        if _apply(entry, any(map(entry.needs, retrained)), say):
            retrained.append(entry)
    cluster.advance()
    return entries


def _namespace(document: Json) -> str | None:
    return metadata.get("namespace") if isinstance(metadata := document.get("metadata"), dict) else None


def _checked(cluster: Cluster, document: Json, file: Path) -> Submitted:
    # What a cluster added to an exported object would be refused.
    document = {key: value for key, value in document.items() if key != "status"}
    if isinstance(metadata := document.get("metadata"), dict):
        own = ("name", "namespace", "labels", "annotations")
        document["metadata"] = {key: metadata[key] for key in own if key in metadata}
    local = with_paths_placed(document, file.absolute().parent, lambda upload: str(upload.base / upload.name))
    subject: Subject = validated(_KINDS[document["kind"]], local, file)
    runs = [subject.metadata.name] if isinstance(subject, FineTuneRun) else []
    if isinstance(subject, FineTuneSweep):
        runs = [point.name for point in points_of(subject)]
    document["apiVersion"] = subject.api_version
    return Submitted(cluster.within(_namespace(document)), document, subject, runs)


def _in_order(entries: list[Submitted], file: Path) -> list[Submitted]:
    if len({(one.cluster.namespace, one.subject.kind, one.subject.metadata.name) for one in entries}) < len(entries):
        raise ManifestError(f"{file} holds two documents of one kind and name. Rename one")
    try:
        return list(TopologicalSorter({one: list(filter(one.needs, entries)) for one in entries}).static_order())
    except CycleError as error:
        name = error.args[1][0].subject.metadata.name
        raise ManifestError(f"{file}: fromRun leads in a circle through {name}") from error


def _secrets(entries: list[Submitted], others: list[_Placed], file: Path, say: Say) -> list[_Placed]:
    """The file's Secrets and the environment's. Any other kind is for Kubernetes."""
    given: dict[str, secrets.Values] = defaultdict(dict)
    placed = []
    for place, document in others:
        kind = str(document.get("kind"))
        if kind == "Secret":
            given[place.namespace] |= secrets.values_in(document)
            placed.append((place, document))
        elif kind.lower().startswith("finetune") or "kind" not in document:
            raise ManifestError(f"{file}: a document has the kind {kind}. Write {' or '.join(_KINDS)}")
        else:
            say(f"The {kind} is left out, since it is for Kubernetes.")
    for entry in entries:
        entry.document = secrets.with_hub_token(entry.cluster, entry.subject, entry.document)
        subject = _checked(entry.cluster, entry.document, file).subject
        found = secrets.from_environment(entry.cluster, subject, given[entry.cluster.namespace])
        placed += [(entry.cluster, document) for document in secrets.as_documents(found)]
    return placed


def _with_files_pushed(entry: Submitted, folder: Path, pushed: dict[tuple[str, str, Upload], str], say: Say) -> Json:
    subject, cluster = entry.subject, entry.cluster
    profile = (subject.spec.template if isinstance(subject, FineTuneSweep) else subject.spec).profile
    site = cluster.site(profile)  # also with nothing to push: without one, the run would wait for ever

    def place(upload: Upload) -> str:
        if (key := (cluster.namespace, profile, upload)) not in pushed:
            links = cluster.is_login_node and is_worth_linking(upload, site)
            pushed[key], is_new = link(upload, site) if links else push(upload, cluster.files(site), site)
            if is_new:
                count = f"{len(upload.files)} files, " if len(upload.files) > 1 else ""
                say(f"{'Linked' if links else 'Pushed'} {upload.name} ({count}{format_size(upload.size_bytes)})")
        return pushed[key]

    return with_paths_placed(
        entry.document, folder, place, lambda path: cluster.is_login_node and is_private(path, site)
    )


def _apply(entry: Submitted, is_parent_retrained: bool, say: Say) -> bool:
    """Makes the spec the document's. Returns whether an earlier result of it gives way to a new one."""
    cluster, kind, name = entry.cluster, type(entry.subject), entry.subject.metadata.name
    spec, is_retrained = entry.document["spec"], is_parent_retrained and kind is not FineTuneEndpoint
    if before := cluster.stored(kind, name):
        if "deletionTimestamp" in before["metadata"]:
            raise CommandError(f"{name} is being deleted. Submit it again once it has gone")
        is_retrained = is_retrained or _training_of(before["spec"]) != _training_of(spec)
        # These two are set by hand, so a file that does not name them leaves them. A new recipe has no steps to finish.
        by_hand = ("suspend",) if is_retrained else ("suspend", "finish")
        wanted = {field: before["spec"][field] for field in by_hand if field in before["spec"]} | spec
        if before["spec"].get("finish") and "finish" not in wanted:
            say(f"{name} trains anew, so it is no longer told to finish.")
        if wanted != before["spec"]:  # apply alone would keep every field that another tool has set
            cluster.replace_spec(kind, name, wanted)
    cluster.apply(entry.document)
    entry.subject = cluster.again(entry.subject)
    if follows_parent := bool(before) and is_retrained and is_parent_retrained:
        request_rerun(cluster, entry.subject)
        entry.subject = cluster.again(entry.subject)
    is_edited = before and before["metadata"]["generation"] != entry.subject.metadata.generation
    change = "edited" if is_edited else "to follow its parent" if follows_parent else "unchanged"
    say(f"Submitted {name}, {change}." if before else f"Submitted {name}.")
    return is_retrained or not before


def _training_of(spec: Json) -> object:
    """What decides the weights of a run or of a sweep's runs, however it is written."""
    try:
        return Recipe.model_validate(spec.get("template", spec)).choices(), spec.get("parameters")
    except ValueError:
        return None
