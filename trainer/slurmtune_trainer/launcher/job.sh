#!/bin/sh
# The script of every job. Nothing that a user wrote is ever run as part of it.
# 66, 67 and 79 are the exit codes FILES_MISSING, NO_PYTHON and NOT_WRITABLE.
"$SLURMTUNE_PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || exit 67

# Only prepare carries the trainer's source. Later stages use the copy that it stores.
source_archive='@SOURCE@'
if [ ! -e "$SLURMTUNE_CODE" ]; then
    [ -n "$source_archive" ] || exit 66
    mkdir -p "${SLURMTUNE_CODE%/*}" &&
        printf %s "$source_archive" | base64 -d >"$SLURMTUNE_CODE.$SLURM_JOB_ID" &&
        mv "$SLURMTUNE_CODE.$SLURM_JOB_ID" "$SLURMTUNE_CODE" || exit 79
fi

export PYTHONPATH="$SLURMTUNE_CODE${PYTHONPATH:+:$PYTHONPATH}" PYTHONSAFEPATH=1
exec "$SLURMTUNE_PYTHON" -m slurmtune_trainer.launcher
