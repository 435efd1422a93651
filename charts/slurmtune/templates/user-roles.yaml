{{- if .Values.rbac.create }}
{{- $name := include "slurmtune.name" . }}
{{- /* Neither role may write a run's status, which holds its hours. */}}
{{- $verbs := dict "view" "get, list, watch" "edit" "get, list, watch, create, update, patch, delete, deletecollection" }}
{{- range $role, $allowed := $verbs }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-{{ $role }}
  labels:
    {{- include "slurmtune.labels" $ | nindent 4 }}
    {{- if $.Values.rbac.aggregate }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
    {{- end }}
rules:
  - {apiGroups: [slurmtune.dev], resources: [finetuneruns, finetunesweeps, finetuneendpoints], verbs: [{{ $allowed }}]}
  - {apiGroups: [""], resources: [events], verbs: [get, list, watch]}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-read-profiles
  labels: {{- include "slurmtune.labels" . | nindent 4 }}
rules:
  - {apiGroups: [slurmtune.dev], resources: [slurmprofiles], verbs: [get, list, watch]}
{{- with .Values.rbac.profileReaders }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-read-profiles
  labels: {{- include "slurmtune.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-read-profiles}
subjects:
  {{- range . }}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: {{ quote . }}}
  {{- end }}
{{- end }}
{{- end }}
