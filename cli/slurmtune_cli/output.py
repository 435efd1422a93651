"""How commands print their results."""

import json
import sys
from typing import Any

from ruamel.yaml import YAML


def print_result(result: Any, output: str | None, text: str | None = None) -> None:
    """With no format asked for, the text if there is one, and otherwise YAML."""
    if output is None and text is not None:
        print(text)
    elif output == "json":
        print(json.dumps(result, indent=2))
    else:
        yaml = YAML()
        yaml.width = 4096
        yaml.dump(result, sys.stdout)
