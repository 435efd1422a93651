"""A report as the text of a job's Comment. Standard library only, because the launcher writes it."""

import base64
import zlib

REPORT_VERSION = 1
REPORT_BYTES = 1024  # what Slurm keeps of a Comment
_PACKED = "z:"
_MOST_UNPACKED_BYTES = 16384
# zlib's preset dictionary. It is part of the format: with any change, earlier reports could not be read.
_USUAL_WORDS = (
    b'{"v":1,"final":true,"next":"done","fingerprint":"checkpointStep":"data":{"rows":"trainRows":"holdoutRows":'
    b'"skippedRows":"tokens":"supervisedTokens":"plan":{"strategy":"why":"A whole copy needs GiB, and a GPU has '
    b'of the layers are recomputed to fit.","trainableParameters":"trainedLayers":["q_proj","k_proj","v_proj",'
    b'"o_proj","gate_proj","up_proj","down_proj"],"memoryPerGpuGiB":"checkpointGiB":"storageGiB":"steps":'
    b'"estimatedGpuHours":"savings":["packing","sharedPrefix","lastLayer","chunkedLoss","fusedLora","flashAttention",'
    b'"compiledLayers"],"skippedSavings":{"files":["adapter","model","report.html"],"scoringGpus":"progress":{"step":'
    b'"totalSteps":"holdoutLoss":"tokensPerSecond":"gpuUtilization":"powerWatts":"usage":{"firstStepAt":"lastStepAt":'
    b'"stepSeconds":"scores":{"base":{"loss":"accuracy":"validCalls":"exactCalls":"falseCalls":"chatLoss":'
    b'"preferenceAccuracy":"cappedAnswers":"intervals":"tuned":"prompts":"samples":"recovered":{"seconds":"exitCode":'
)


def packed(report: str, limit: int = REPORT_BYTES) -> str:
    """JSON as it is if it fits, since people read Comments too. A plan with all scores does not, and is deflated."""
    if len(report) <= limit:
        return report
    deflater = zlib.compressobj(9, wbits=-zlib.MAX_WBITS, zdict=_USUAL_WORDS)
    return _PACKED + base64.b85encode(deflater.compress(report.encode()) + deflater.flush()).decode()


def unpacked(comment: str) -> str | bytes:
    if not comment.startswith(_PACKED):
        return comment
    try:
        deflated = base64.b85decode(comment.removeprefix(_PACKED))
        return zlib.decompressobj(-zlib.MAX_WBITS, _USUAL_WORDS).decompress(deflated, _MOST_UNPACKED_BYTES)
    except (ValueError, zlib.error):
        return ""
