# All that the operator needs from Kubernetes. To narrow its access to Secrets, move that rule into a Role in each
# tenant's namespace and in the namespace of Slurm's key.
apiVersion: v1
kind: Namespace
metadata: {name: slurmtune}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: operator, namespace: slurmtune}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: slurmtune-operator}
rules:
  - {apiGroups: [slurmtune.dev], resources: [finetuneruns], verbs: [get, list, watch, patch]}
  - {apiGroups: [slurmtune.dev], resources: [slurmprofiles], verbs: [get, list, watch]}
  - {apiGroups: [slurmtune.dev], resources: [finetuneruns/status, slurmprofiles/status], verbs: [update]}
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: slurmtune-operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: slurmtune-operator}
subjects: [{kind: ServiceAccount, name: operator, namespace: slurmtune}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: lease, namespace: slurmtune}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: lease, namespace: slurmtune}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: lease}
subjects: [{kind: ServiceAccount, name: operator, namespace: slurmtune}]
