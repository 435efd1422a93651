# Values of charts/slurmtune for a Soperator cluster that two teams share.
soperator: {clusterName: soperator, namespace: soperator}
storageRoot: /data/{user}/slurmtune  # /mnt/data on Soperator 4
tenants:
  - {namespace: research, user: research, account: research, limits: {maxGpus: 32, maxRunGpuHours: 500}}
  - {namespace: product, user: product, limits: {maxJobs: 8, qos: [low]}}
watchNamespaces: [research, product]
profile:
  spec:
    gpus: {type: H200, perNode: 8, memory: 140Gi, pricePerHour: 3.5}
    resources: {cpusPerGpu: 16, memoryPerGpu: 180Gi}
serviceMonitor: {enabled: true}
alerts: {enabled: true}
dashboard: {enabled: true, namespace: monitoring-system}
networkPolicy: {enabled: true}
