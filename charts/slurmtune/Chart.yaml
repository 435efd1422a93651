apiVersion: v2
name: slurmtune
description: The operator that turns FineTuneRuns into Slurm jobs, with a profile for Soperator
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
