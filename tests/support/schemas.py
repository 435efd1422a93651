"""What a CRD's schema no longer takes, of all that an earlier one did."""

import re
from math import inf

_FLOORS, _CEILINGS = ("minimum", "minLength", "minItems"), ("maximum", "maxLength", "maxItems", "maxProperties")
_OPEN = ("x-kubernetes-preserve-unknown-fields", "x-kubernetes-int-or-string")
# Parts of patterns that were rewritten to take more, with what they replace.
_WIDENED = {r"[^\x00-,/:-@\[-^`{-\xa0]+": r"[\w.-]+"}


def schema_of(definition):
    (version,) = [version for version in definition["spec"]["versions"] if version["name"] == "v1alpha1"]
    return version["schema"]["openAPIV3Schema"]


def _as_released(rule):
    for wider, released in _WIDENED.items():
        rule = rule.replace(wider, released)
    return rule


def _added_words(old, new):
    """New fields and choices at any depth. A rule that names one is taken to be about it."""
    old = {"properties": {}} | old
    shared = [
        (old["properties"][name], child)
        for name, child in new.get("properties", {}).items()
        if name in old["properties"]
    ]
    shared += [(old["items"], new["items"])] if "items" in old and "items" in new else []
    own = {*new.get("properties", {}), *new.get("enum", [])} - {*old.get("properties", {}), *old.get("enum", [])}
    return own.union(*(_added_words(*both) for both in shared))


def narrowings(old, new, path=""):
    added = _added_words(old, new)
    if "enum" in old:  # a list of choices may become a name, as long as they all fit
        old = old | {"maxLength": max(len(str(choice)) for choice in old["enum"])}
    rules = [{_as_released(rule["rule"]) for rule in side.get("x-kubernetes-validations", [])} for side in (old, new)]
    if old.get("exclusiveMaximum"):  # a rule may repeat a bound, to give it a better message
        rules[0].add(f"double(self) < {float(old['maximum'])}")
    changes = {
        "has another type": old.get("type") != new.get("type")
        and (old.get("type"), new.get("type")) != ("integer", "number"),
        "takes less": any(old.get(key) and not new.get(key) for key in _OPEN),
        "has lost a choice": "enum" in new and not ("enum" in old and set(old["enum"]) <= set(new["enum"])),
        "has a new required field": set(new.get("required", [])) - set(old.get("required", [])),
        "has a higher floor": any(new.get(key, -inf) > old.get(key, -inf) for key in _FLOORS),
        "has a lower ceiling": any(new.get(key, inf) < old.get(key, inf) for key in _CEILINGS),
        "excludes a bound": any(new.get(key) and not old.get(key) for key in ("exclusiveMinimum", "exclusiveMaximum")),
        "has a new pattern": any(new.get(key) not in (None, old.get(key)) for key in ("pattern", "format")),
        "has a new rule for old fields": any(not added & set(re.findall(r"\w+", rule)) for rule in rules[1] - rules[0]),
    }
    yield from (f"{path} {change}" for change, holds in changes.items() if holds)
    for name, child in old.get("properties", {}).items():
        if name in new.get("properties", {}):
            yield from narrowings(child, new["properties"][name], f"{path}.{name}")
        else:
            yield f"{path}.{name} is gone"
    for nested in {"items", "additionalProperties"} & old.keys() & new.keys():
        yield from narrowings(old[nested], new[nested], f"{path}[]")
