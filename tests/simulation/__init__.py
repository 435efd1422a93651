"""Drives the real reconciler, `decide` and poller against models of Slurm and Kubernetes, one seed to a history."""
