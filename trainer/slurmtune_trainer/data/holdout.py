"""Which rows are kept for scoring. No seed enters, so runs on the same data are scored on the same rows."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

from slurmtune_trainer.data.conversation import Conversation


def prompt_key(conversation: Conversation) -> bytes:
    """Rows that open with the same question count as one prompt, whatever their spacing, case or tools."""
    opening = next((turn for turn in conversation.messages if turn["role"] == "user"), conversation.messages[0])
    return hashlib.sha256(" ".join(opening["content"].casefold().split()).encode()).digest()[:8]


def holdout_size(setting: int | str | None, rows: int) -> int:
    if setting is None:
        return min(max(round(rows * 0.02), 20), 1000, rows // 5)
    return setting if isinstance(setting, int) else round(rows * float(setting.removesuffix("%")) / 100)


def choose_holdout(keys: Sequence[bytes], size: int) -> list[int]:
    """Up to `size` rows, in an order as good as random. Rows with one key are taken together or not at all."""
    groups = defaultdict(list)
    for row, key in enumerate(keys):
        groups[key].append(row)
    held: list[int] = []
    for key in sorted(groups):
        if len(held) + len(groups[key]) <= size:
            held += groups[key]
    return held
