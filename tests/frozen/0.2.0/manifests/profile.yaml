# A Soperator cluster named soperator, in the namespace of that name, with nodes of 8 H200s.
# The chart makes such a profile. As a file, it serves slurmtune plan and slurmtune render.
apiVersion: slurmtune.dev/v1alpha1
kind: SlurmProfile
metadata: {name: default}
spec:
  slurm:
    url: http://soperator-rest-svc.soperator.svc:6820
    jwtKeySecretRef: {namespace: soperator, name: soperator-rest-jwt-key, key: rest_jwt.key}
  tenants: [{namespace: default, user: trainer}]
  storage: {root: "/data/{user}/slurmtune"}  # /mnt/data on Soperator 4
  gpus: {type: H200, perNode: 8, memory: 140Gi}
  resources: {cpusPerGpu: 8, memoryPerGpu: 100Gi}
