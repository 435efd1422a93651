#!/bin/sh
# The script of every job. Nothing that a user wrote is ever run as part of it.
# The exit codes are those of slurmtune_api/exits.py.

# The profile's sourceFiles. A site writes them for bash, which then starts this script again.
[ -z "$SLURMTUNE_SOURCE_FILES" ] || [ "$1" = sourced ] || exec /bin/bash -c '
    export HOME=${HOME:-~} USER=${USER:-$SLURM_JOB_USER}
    IFS=: read -ra slurmtune_files <<<"$SLURMTUNE_SOURCE_FILES"
    trap "echo \"\$slurmtune_file, of sourceFiles, ended the job.\"; exit 65" EXIT
    for slurmtune_file in "${slurmtune_files[@]}"; do
        . "$slurmtune_file"
    done
    exec /bin/sh "$0" sourced' "$0"

"$SLURMTUNE_PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || exit 67

# Only prepare carries the trainer's source. Later stages use the copy that it stores.
source_archive='@SOURCE@'
if [ ! -e "$SLURMTUNE_CODE" ]; then
    [ -n "$source_archive" ] || exit 66
    draft=$SLURMTUNE_CODE.$SLURM_JOB_ID
    error=$(exec 2>&1; export LC_ALL=C; mkdir -p "${draft%/*}" &&
        printf %s "$source_archive" | base64 -d >"$draft" && mv "$draft" "$SLURMTUNE_CODE") || {
        rm -f "$draft"
        echo "$error"
        case $error in *"No space left"* | *"quota exceeded"*) exit 78 ;; *) exit 79 ;; esac
    }
fi

export PYTHONPATH="$SLURMTUNE_CODE${PYTHONPATH:+:$PYTHONPATH}" PYTHONSAFEPATH=1
exec "$SLURMTUNE_PYTHON" -m slurmtune_trainer.launcher
