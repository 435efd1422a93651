"""How commands print their results."""

import json
import sys
from typing import Any

from ruamel.yaml import YAML


def print_result(result: Any, output: str) -> None:
    if output == "json":
        print(json.dumps(result, indent=2))
    else:
        yaml = YAML()
        yaml.width = 4096
        yaml.dump(result, sys.stdout)
