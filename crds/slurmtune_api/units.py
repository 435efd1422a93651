"""Durations, sizes, names and paths as users write them."""

import re
from typing import Annotated

from pydantic import Field

from slurmtune_api.base import Rule, matching

GIB = 2**30
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_BYTES = {"M": 10**6, "G": 10**9, "T": 10**12, "Mi": 2**20, "Gi": GIB, "Ti": 2**40}
_HUB_ID, _PATH = r"\w[\w.-]*(/\w[\w.-]*)?", r"/[^\x00-\x1f]*"
DURATION = "[1-9][0-9]{0,4}[dhms]([0-9]{1,4}[hms]){0,3}"
SEND_IT = "slurmtune submit sends the files that relative paths name, and slurmtune push prints the path of one"

Duration = Annotated[str, Field(max_length=24), matching(DURATION, "must be a duration such as 90s, 15m or 1h30m")]
Size = Annotated[
    str,
    Field(max_length=16),
    matching(r"[1-9][0-9]{0,6}(\.[0-9]{1,3})?[MGT]i?", "must be a size such as 512Mi or 40Gi"),
]
KubernetesName = Annotated[
    str,
    Field(max_length=253),
    matching(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", "must be a Kubernetes name: lower-case letters, digits, - and ."),
]
SlurmName = Annotated[str, Field(max_length=128), matching(r"[^\s,\x00]+", "must be one name, with no space or comma")]
# A backslash would turn off Slurm's expansion of the log's name, and a colon would split PYTHONPATH.
_CLUSTER_PATH = r"/[^\x00-\x1f\\:]*"
_NO_CLUSTER_PATH = "must be an absolute path with no colon, backslash or control character"
ClusterPath = Annotated[str, Field(max_length=512), matching(_CLUSTER_PATH, _NO_CLUSTER_PATH)]
UsersPath = Annotated[str, Field(max_length=512), matching(_CLUSTER_PATH, f"{_NO_CLUSTER_PATH}: {SEND_IT}")]
Source = Annotated[
    str,
    Field(max_length=1024),
    matching(f"{_PATH}|{_HUB_ID}", f"must be a Hub id such as org/name, or an absolute path on the cluster: {SEND_IT}"),
]
DataSource = Annotated[
    str,
    Field(max_length=2048),
    matching(
        rf"{_PATH}|(https?|s3)://[^\x00-\x1f]+|{_HUB_ID}",
        f"must be a Hub id such as org/name, an https or s3 URL, or an absolute path on the cluster: {SEND_IT}",
    ),
]


def count_or_text(least: int, pattern: str, message: str) -> Rule:
    """A rule for a field that takes a whole number or a string."""
    return Rule(
        message,
        f"type(self) == int ? self >= {least} : self.matches(r'^({pattern})$')",
        lambda value: value >= least if isinstance(value, int) else re.fullmatch(pattern, value),
    )


def seconds(duration: str) -> int:
    return sum(int(count) * _SECONDS[unit] for count, unit in re.findall(r"(\d+)([dhms])", duration))


def size_bytes(size: str) -> int:
    number = size.rstrip("MGTi")
    return int(float(number) * _BYTES[size.removeprefix(number)])


def format_duration(total_seconds: float) -> str:
    """The two largest units, as kubectl shows an age."""
    minutes, second = divmod(round(total_seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d{hour}h"
    if hours:
        return f"{hours}h{minute}m"
    return f"{minute}m{second}s" if minute else f"{second}s"


def format_size(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:.1f} MiB"


MetricName = Annotated[
    str,
    Field(max_length=40),
    matching(r"[A-Za-z][\w-]*", "must start with a letter, and have only letters, digits, - and _"),
]
