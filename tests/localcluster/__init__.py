"""A real Kubernetes API and a real two-node Slurm cluster on this machine's loopback. Standard library only."""
