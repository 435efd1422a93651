"""The API server, with its schema and CEL, and pydantic take the same specs."""

import json
import random
import ssl
from collections import Counter
from contextlib import closing
from copy import deepcopy
from http.client import HTTPSConnection
from urllib.parse import urlsplit

import pytest
from pydantic import ValidationError

from slurmtune_api.crd import definitions
from slurmtune_api.kinds import KINDS
from support.objects import endpoint_manifest, profile_manifest, run_manifest, sweep_manifest
from support.schemas import schema_of

WORDS = [
    "low",
    "a-1.b",
    "org/name",
    "/data/a b",
    "https://host/a",
    "s3://b/k",
    "15m",
    "40Gi",
    "5%",
    "train[:9%]",
    "A_B",
]
WORDS += ["node-[0-3]", "training.seed", "{user}@login", "app=login", "", "loss"]
# Where RE2, Python and Go's strings differ: spaces, digits and letters beyond ASCII, line ends, and wide characters.
ODD = "\u00a0\u2003\u3000\u0085\u2028\v\f\x1c\n\r\t\0\x7f ,:\\é\u0663\u00b2\u212a\u017f\u0301\ufeff中\U0001f600"


def a_text(chance, schema):
    limit = schema.get("maxLength", 0)
    text, place = chance.choice(WORDS), chance.choice([0, 1, 2, 99])
    if 0 < limit < 3000 and chance.random() < 0.1:  # lengths count characters, not bytes
        return (text + chance.choice("aé\U0001f600") * limit * 2)[: limit + chance.randint(0, 1)]
    return text[:place] + chance.choice([chance.choice(ODD), ""]) + text[place:]


def a_number(chance, schema):
    bounds = [schema[end] + step for end in ("minimum", "maximum") if end in schema for step in (-1, 0, 1)]
    return chance.choice([*bounds, 0, 1, 2, 0.5, 0.333, 1e-9, -1, 2**40])


def a_value(chance, schema):
    if "enum" in schema:
        return chance.choice([*schema["enum"], schema["enum"][0].title() + "x"])
    if "properties" in schema:
        names = [name for name in schema["properties"] if name in schema.get("required", []) or chance.random() < 0.2]
        return {name: a_value(chance, schema["properties"][name]) for name in names}
    match schema.get("type") or chance.choice(["string", "integer"]):
        case "object":
            return {a_text(chance, {}): a_value(chance, schema.get("additionalProperties", {}))}
        case "array":
            return [a_value(chance, schema["items"]) for _ in range(chance.choice([0, 1, 1, 2]))]
        case "string":
            return a_text(chance, schema)
        case "boolean":
            return chance.random() < 0.5
    return a_number(chance, schema)


def mutate(chance, value, schema):
    """Sets one field somewhere in the value, so that what else is there stays valid."""
    if isinstance(value, list) and value and "properties" in schema["items"] and chance.random() < 0.8:
        return [mutate(chance, value[0], schema["items"]), *value[1:]]
    if "properties" in schema and (value is not None or chance.random() < 0.7):
        name = chance.choice(list(schema["properties"]))
        return (value or {}) | {name: mutate(chance, (value or {}).get(name), schema["properties"][name])}
    return a_value(chance, schema)


GRADED = {
    "graders": [{"name": "low", "type": "regex", "pattern": "a"}, {"name": "A_B", "type": "exact"}],
    "benchmarks": [{"task": "mmlu"}],
    "datasets": [{"name": "low", "source": "/a"}, {"name": "A_B", "source": "/b"}],
    "gate": [{"metric": "low", "dataset": "low", "better": True}],
}
REWARDED = {
    "task": "rft",
    "rft": {"rewards": [{"name": "low", "type": "exact"}, {"name": "mine", "type": "number"}]},
    "evaluation": {"graders": GRADED["graders"][1:], "gate": [{"metric": "low", "min": 0}], "objective": "mine"},
}
VALID = {
    "run": (run_manifest(), None),
    "sweep": (sweep_manifest(objective="low", template={"evaluation": GRADED}), None),
    "endpoint": (endpoint_manifest(), None),
    "profile": (profile_manifest(), None),
    "graders": (run_manifest(evaluation=GRADED), ["evaluation"]),
    "rewards": (run_manifest(**REWARDED), ["rft", "evaluation"]),
    "predict": (run_manifest(task="predict"), None),
}


@pytest.mark.parametrize(("valid", "fields"), VALID.values(), ids=VALID)
def test_the_api_server_and_pydantic_take_the_same_specs(cluster, valid, fields):
    kind, chance, verdicts, differences = KINDS[valid["kind"]], random.Random(0), Counter(), []
    schema = schema_of(definitions()[f"{kind.plural()}.yaml"])["properties"]["spec"]
    schema |= {"properties": {name: schema["properties"][name] for name in fields}} if fields else {}
    config = json.loads(cluster.kubernetes.kubeconfig.read_text())
    headers = {"Authorization": f"Bearer {config['users'][0]['user']['token']}", "Content-Type": "application/json"}
    place = "/namespaces/default" if "namespace" in valid["metadata"] else ""
    path = f"/apis/{valid['apiVersion']}{place}/{kind.plural()}?dryRun=All&fieldValidation=Strict"
    address = urlsplit(config["clusters"][0]["cluster"]["server"]).netloc
    with closing(
        HTTPSConnection(address, context=ssl.create_default_context(cafile=cluster.kubernetes.certificate))
    ) as api:
        for _ in range(600):
            manifest = deepcopy(valid) | {"metadata": {"name": "drawn"}}
            for _ in range(chance.choice([1, 1, 2, 3])):
                manifest["spec"] = mutate(chance, manifest["spec"], schema)
            api.request("POST", path, json.dumps(manifest), headers)
            answer = json.load(api.getresponse())
            try:
                refusal = not kind.model_validate(manifest)
            except ValidationError as error:
                refusal = str(error)
            verdicts[bool(refusal)] += 1
            if bool(refusal) != (answer["kind"] == "Status"):
                differences.append((manifest["spec"], refusal or answer["message"]))
    assert differences == []
    assert min(verdicts[True], verdicts[False]) > 60
