# As kubectl get slurmclusters --all-namespaces shows them. slurmrestd's address, Slurm's key and the login Pods' labels
# follow from them.
soperator:
  clusterName: soperator
  namespace: soperator

# Which namespaces may train, and as whom: kubectl explain slurmprofile.spec.tenants
#   - {namespace: default, user: trainer, limits: {maxGpus: 16}}
tenants: []

# Where results go, on storage that all nodes share and each tenant's user can write to. {user} is filled in.
storageRoot: /home/{user}/slurmtune

profile:
  create: true
  name: default
  # Any other field of kubectl explain slurmprofile.spec, such as gpus. slurm and access replace Soperator's.
  # With your own slurm, set access too: the command line needs it to reach logs and results.
  spec: {}

# The only namespaces to watch. The operator then has no right in any other, but to read the profile's key.
# With none, it watches all, and may read any Secret whose name it is given.
watchNamespaces: []

# Helm itself only installs CRDs. With this, helm upgrade upgrades them too.
upgradeCrds: true

rbac:
  create: true
  # Adds the roles for runs to Kubernetes' own view, edit and admin.
  aggregate: true
  # Groups that may read profiles, which the command line needs. A profile holds no Secret's value.
  profileReaders: [system:authenticated]

image:
  repository: slurmtune-operator
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# One leads, under a Lease. The others take over within leaseSeconds.
replicas: 2
leaseSeconds: 15
pollSeconds: 5

resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 1Gi}
nodeSelector: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}
# As in a Pod. The pyslurm back end gets its slurm.conf through these.
env: []
volumes: []
volumeMounts: []

# The first two need the Prometheus operator's CRDs, which Soperator's monitoring stack also reads.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
# Needs serviceMonitor too. On Soperator nothing evaluates the rules until you add a VMAlert: see docs/install.md.
alerts:
  enabled: false
  labels: {}
dashboard:
  enabled: false
  # Soperator's Grafana reads only some namespaces, monitoring-system among them. Default: the release's.
  namespace: ""

networkPolicy:
  enabled: false
  # Namespaces that may scrape the metrics.
  scrapers: [monitoring-system]
  # The API server's ports and slurmrestd's. DNS and the ports of endpoints, 18000 to 18999, are always allowed.
  egressPorts: [443, 6443, 6820]
