"""CustomResourceDefinitions, generated from the models."""

import json
from typing import Any

from slurmtune_api.base import GROUP, VERSION
from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.kinds import SHORT_NAMES
from slurmtune_api.meta import Resource
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import FineTuneSweep

Schema = dict[str, Any]
_NEVER_DELETED = {"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Delete=false,Prune=false"}
_AGE = {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}


def definitions() -> dict[str, Schema]:
    """Each definition by its file's name."""
    state = [_column("State", ".status.state"), _column("Reason", ".status.reason")]
    hours, job = _column("GPU-Hours", ".status.display.gpuHours"), _column("Job", ".status.display.job", wide=True)
    message, ready = _column("Message", ".status.message", wide=True), '.status.conditions[?(@.type=="Ready")]'
    address = _column("Address", ".status.address", wide=True)
    columns: dict[type[Resource], list[Schema]] = {
        FineTuneRun: [
            *state,
            _column("Progress", ".status.display.progress"),
            hours,
            _column("Accuracy", ".status.headline"),
            _column("Valid-Calls", ".status.display.validCalls"),
            _AGE,
            job,
            _column("ETA", ".status.progress.eta", wide=True),
            _column("Adapter", ".status.adapterPath", wide=True),
            message,
        ],
        FineTuneSweep: [
            *state,
            _column("Runs", ".status.display.runs"),
            _column("Active", ".status.runs.active"),
            _column("Failed", ".status.runs.failed"),
            hours,
            _column("Best", ".status.best"),
            _column("Objective", ".status.display.objective"),
            _AGE,
            message,
        ],
        FineTuneEndpoint: [*state, _column("URL", ".status.url"), hours, _AGE, job, address, message],
        SlurmProfile: [
            _column("Ready", f"{ready}.status"),
            _column("Slurm", ".status.slurmVersion"),
            _column("API", ".status.apiVersion"),
            _AGE,
            _column("Message", f"{ready}.message", wide=True),
        ],
    }
    return {f"{kind.plural()}.yaml": _definition(kind, own) for kind, own in columns.items()}


def _column(name: str, path: str, *, wide: bool = False) -> Schema:
    return {"name": name, "type": "string", "jsonPath": path} | ({"priority": 1} if wide else {})


def _definition(model: type[Resource], columns: list[Schema]) -> Schema:
    singular, short_names = model.__name__.lower(), [name for name, kind in SHORT_NAMES.items() if kind is model]
    source = model.model_json_schema()
    spec, status = (_structural(source["properties"][part], source["$defs"]) for part in ("spec", "status"))
    _drop_rules(status)
    # With no status at all, Flux and Helm would take a new run for a finished one.
    status["default"] = {"observedGeneration": -1}
    standard = {"apiVersion": {"type": "string"}, "kind": {"type": "string"}, "metadata": {"type": "object"}}
    schema = {
        "description": source["description"],
        "type": "object",
        "required": ["spec"],
        "properties": standard | {"spec": spec, "status": status},
    }
    schema |= {key: source[key] for key in ["x-kubernetes-validations"] if key in source}
    version = {"name": VERSION, "served": True, "storage": True, "subresources": {"status": {}}}
    names = {"kind": model.__name__, "singular": singular, "plural": model.plural(), "categories": ["slurmtune"]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting a CRD deletes every run, so neither Helm nor Argo CD may.
        "metadata": {"name": f"{model.plural()}.{GROUP}", "annotations": _NEVER_DELETED},
        "spec": {
            "group": GROUP,
            "scope": "Cluster" if model is SlurmProfile else "Namespaced",
            "names": names | ({"shortNames": short_names} if short_names else {}),
            "versions": [version | {"additionalPrinterColumns": columns, "schema": {"openAPIV3Schema": schema}}],
        },
    }


def _structural(node: Schema, shared: Schema) -> Schema:
    """Rewrite pydantic's JSON Schema in the subset that Kubernetes accepts."""
    if not (node := _one_type(node, shared)):
        return {"x-kubernetes-preserve-unknown-fields": True}
    node.pop("title", None)
    # Defaults are described, not stored: an object stays as its author wrote it.
    default = node.pop("default", None)
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
        if default not in (None, [], "") and not isinstance(default, dict):
            node["description"] += f" Default: {default if isinstance(default, str) else json.dumps(default)}."
    if "const" in node:
        node["enum"] = [node.pop("const")]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if exclusive in node:
            node[bound], node[exclusive] = node[exclusive], True
    if node.get("additionalProperties") is True:
        node["x-kubernetes-preserve-unknown-fields"] = node.pop("additionalProperties")
    for nested in {"items", "additionalProperties"} & node.keys():
        node[nested] = _structural(node[nested], shared)
    if "properties" in node:
        node["properties"] = {name: _structural(child, shared) for name, child in node["properties"].items()}
    return dict(sorted(node.items(), key=lambda entry: (entry[0] == "properties", entry[0])))


def _one_type(node: Schema, shared: Schema) -> Schema:
    node = dict(node)
    if reference := node.pop("$ref", None):
        return dict(shared[reference.rsplit("/", 1)[1]]) | node
    options = [option for option in node.pop("anyOf", []) if option.get("type") != "null"]
    if len(options) == 1:
        return _one_type(options[0], shared) | node
    if [option["type"] for option in options] == ["integer", "string"]:
        return node | {"x-kubernetes-int-or-string": True, "maxLength": options[1]["maxLength"]}
    if options:
        return node | {"type": "string", "enum": [v for o in options for v in o.get("enum", [o.get("const")])]}
    return node


def _drop_rules(node: Schema) -> None:
    """Only the operator writes status, and rules in its unbounded lists would exceed CEL's cost limit."""
    node.pop("x-kubernetes-validations", None)
    nested = [node[kind] for kind in ("items", "additionalProperties") if kind in node]
    for child in [*node.get("properties", {}).values(), *nested]:
        _drop_rules(child)
