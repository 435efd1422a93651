"""A job's exit codes. Standard library only, because the launcher reads it."""

from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    WRONG_INPUT = 65
    FILES_MISSING = 66
    NO_PYTHON = 67
    NO_SLURM_COMMANDS = 68
    NO_GPU = 69
    CRASHED = 70
    GPU_OUT_OF_MEMORY = 71
    HOST_OUT_OF_MEMORY = 72
    HUNG = 73
    LOSS_NOT_FINITE = 74
    STOPPED = 75
    TIME_LIMIT = 76
    BUDGET_SPENT = 77
    DISK_FULL = 78
    NOT_WRITABLE = 79
    SUPERSEDED = 80
    GPU_MEMORY_TIGHT = 81
    IDLE = 82
