#!/bin/sh
# Stands in for a job's Python, in tests of the controller's job: a stage is done once the file GATE is gone.
[ "$1" = -c ] && exit 0
case $SLURM_JOB_NAME in *_prepare-*) next=train ;; *) next=done ;; esac
trap '' USR2
while [ -e "$GATE" ]; do sleep 0.5; done
sleep "${SECONDS_A_STAGE:-0}"
scontrol update "JobId=$SLURM_JOB_ID" "Comment={\"final\":true,\"next\":\"$next\",\"fingerprint\":\"0123456789abcdef\"}"
