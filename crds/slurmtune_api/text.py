"""Users' text on its way to a terminal. Standard library only."""

import re

# Control characters but tab and newline, the overrides of text direction, and the surrogates of undecodable names.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """What a terminal would act on becomes text, such as `\\x1b`."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
