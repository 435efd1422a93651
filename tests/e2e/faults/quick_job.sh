#!/bin/sh
# Stands in for a job's Python, for tests of the controller alone: each stage says at once that it is done.
[ "$1" = -c ] && exit 0
case $SLURM_JOB_NAME in *_prepare-*) next=train ;; *) next=done ;; esac
while [ -e "$GATE" ]; do sleep 0.2; done
scontrol update "JobId=$SLURM_JOB_ID" "Comment={\"final\":true,\"next\":\"$next\",\"fingerprint\":\"0123456789abcdef\"}"
