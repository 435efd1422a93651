"""Quoting another library's error without the secrets that it may hold. Standard library only."""

import os
import re

_SECRET_NAME = re.compile("TOKEN|KEY|PASSWORD|SECRET")


def describe(error: BaseException | str) -> str:
    text = str(error)
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value.strip()) >= 6:
            text = text.replace(value.strip(), "***")
    text = re.sub(r"(?<=://)[^/\s]*@|\?[^\s'\"]+=[^\s'\"]*", "", text)
    return " ".join(text.split())[:300].rstrip(".") or type(error).__name__
