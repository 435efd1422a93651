apiVersion: v2
name: finetune-run
description: FineTuneRuns from values, for GitOps
type: application
version: 0.2.0
