"""Variables such as PATH, which extend their earlier value. Standard library only, because the launcher reads it."""


def expand_search_path(name: str, value: str, earlier: str) -> str:
    """Replace an entry that names the variable itself, as a shell or Kubernetes writes that, by its earlier value."""
    references, entries = {f"${name}", f"${{{name}}}", f"$({name})"}, value.split(":")
    if not name.endswith("PATH") or references.isdisjoint(entries):
        return value
    return ":".join(filter(None, (earlier if entry in references else entry for entry in entries)))
