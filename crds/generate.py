"""Writes what follows from the models: the CRDs, here and in the operator's chart, and docs/reference.md."""

import io
from collections.abc import Iterator
from pathlib import Path

from ruamel.yaml import YAML

from slurmtune_api.crd import Schema, definitions

PROJECT = Path(__file__).parents[1]
_NOTE = "Generated from the models in slurmtune_api by `make crds`."
_NOT_API = ("work", "display", "open")


def generated() -> dict[Path, str]:
    yaml, files = YAML(), {PROJECT / "docs/reference.md": "\n".join(_reference()) + "\n"}
    yaml.width = 4096
    yaml.representer.ignore_aliases = lambda _: True
    for name, definition in definitions().items():
        yaml.dump(definition, text := io.StringIO())
        files |= {
            PROJECT / folder / name: f"# {_NOTE}\n{text.getvalue()}" for folder in ("crds", "charts/slurmtune/crds")
        }
    return files


def _reference() -> Iterator[str]:
    yield f"# Reference\n\n{_NOTE} `kubectl explain` shows the same. Required fields are bold."
    yield "\n`slurmtune submit` and `slurmtune run` also take [relative paths](commands.md#submit) for absolute ones."
    yield "A login node's profile has [a few fields of its own](profile.md#only-on-a-login-node)."
    described: dict[str, str] = {}
    for definition in definitions().values():
        kind, schema = (
            definition["spec"]["names"]["kind"],
            definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"],
        )
        yield f"\n## {kind}\n\n{schema['description']}"
        for part in ("spec", "status"):
            yield f"\n| `{part}` | Type | Meaning |\n|---|---|---|"
            yield from _rows(schema["properties"][part], "", f"{kind}.{part}", described)


def _rows(schema: Schema, prefix: str, root: str, described: dict[str, str]) -> Iterator[str]:
    """`described` has where each object's fields are listed, so that none is listed twice."""
    described[str(schema["properties"])] = f"{root}.{prefix}".rstrip(".")
    for name, field in schema["properties"].items():
        if name in _NOT_API:
            continue
        path, inner = f"{prefix}{name}{'[]' * ('items' in field)}", field.get("items", field)
        earlier = described.get(str(inner.get("properties")))
        shown = f"**`{path}`**" if name in schema.get("required", []) else f"`{path}`"
        yield f"| {shown} | {f'as `{earlier}`' if earlier else _type(inner)} | {field['description']} |"
        if "properties" in inner and not earlier:
            yield from _rows(inner, f"{path}.", root, described)


def _type(schema: Schema) -> str:
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    if "x-kubernetes-int-or-string" in schema:
        return "integer or string"
    return "map" if schema.get("type") == "object" and "properties" not in schema else str(schema.get("type", "any"))


if __name__ == "__main__":
    for file, content in generated().items():
        file.write_text(content, encoding="utf-8")
