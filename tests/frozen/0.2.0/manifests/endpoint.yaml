# Serves the run of function-calling.yaml and its base model. Make the key first:
#   kubectl create secret generic endpoint --from-literal=key="$(openssl rand -hex 24)"
# or, on a login node:
#   export SLURMTUNE_API_KEY="$(openssl rand -hex 24)"
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneEndpoint
metadata: {name: home-assistant}
spec:
  runs: [home-assistant]
  engine: transformers
  apiKeySecretRef: {name: endpoint, key: key}
  idleTimeout: 30m
