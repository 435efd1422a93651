"""The modules that a Python grader imports from beside its file. Standard library only."""

import ast
from contextlib import suppress
from pathlib import Path


def local_imports(code: str, folder: Path) -> dict[str, str]:
    """The text of the modules beside a grader's file that it imports, so that an edit to one is noticed."""
    found: dict[str, str] = {}
    pending = [code]
    while pending:
        for name in _imported_names(pending.pop()):
            for path in [*folder.glob(f"{name}.py"), *folder.glob(f"{name}/**/*.py")]:
                if (key := str(path.relative_to(folder))) not in found:
                    found[key] = path.read_text(encoding="utf-8", errors="replace")
                    pending.append(found[key])
    return dict(sorted(found.items()))


def _imported_names(code: str) -> set[str]:
    modules: list[str] = []
    with suppress(SyntaxError, ValueError):  # the child process reports those
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                modules.append(node.module)
    return {module.partition(".")[0] for module in modules}
