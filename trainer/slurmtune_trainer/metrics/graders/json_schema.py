"""A user's JSON Schema, which never fetches anything."""

from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from jsonschema_specifications import REGISTRY as META_SCHEMAS  # type: ignore[import-untyped]
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012


def validator_of(schema: dict[str, Any]) -> Validator:
    """Raises ValueError for a schema that is wrong, even in a part that few answers would reach."""
    kind = validator_for(schema, Draft202012Validator) if isinstance(schema.get("$schema"), str) else None
    kind = kind or Draft202012Validator
    try:
        kind.check_schema(schema)
        root = Resource.from_contents(schema, default_specification=DRAFT202012)
        _resolve_all(root, META_SCHEMAS.resolver_with_root(root))
    except SchemaError as error:
        raise ValueError(f"is wrong at {error.json_path[:80]} ({error.message[:100]})") from error
    except Unresolvable as error:
        raise ValueError("has a $ref that leads to nothing inside it, and none is ever fetched") from error
    return kind(schema, registry=Registry())  # the default registry would download a $ref


def _resolve_all(resource: Resource[Any], resolver: Any) -> None:
    if isinstance(resource.contents, dict) and "$ref" in resource.contents:
        resolver.lookup(resource.contents["$ref"])
    for part in resource.subresources():
        _resolve_all(part, resolver.in_subresource(part))
