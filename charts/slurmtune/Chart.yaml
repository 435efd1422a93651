apiVersion: v2
name: slurmtune
description: The operator that turns FineTuneRuns into Slurm jobs, with a profile for Soperator
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
