"""A report as the text of a job's Comment. Standard library only, because the launcher writes it."""

import base64
import zlib

REPORT_VERSION = 1
REPORT_BYTES = 1024  # what Slurm keeps of a Comment
_PACKED = "z:"
_MOST_UNPACKED_BYTES = 16384


def packed(report: str) -> str:
    """JSON as it is if it fits, since people read Comments too. A plan with all scores does not, and is deflated."""
    if len(report) <= REPORT_BYTES:
        return report
    return _PACKED + base64.b85encode(zlib.compress(report.encode(), 9, -zlib.MAX_WBITS)).decode()


def unpacked(comment: str) -> str | bytes:
    if not comment.startswith(_PACKED):
        return comment
    try:
        deflated = base64.b85decode(comment.removeprefix(_PACKED))
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(deflated, _MOST_UNPACKED_BYTES)
    except (ValueError, zlib.error):
        return ""
