{{- define "slurmtune.name" -}}
{{ ternary .Release.Name (printf "%s-slurmtune" .Release.Name) (contains "slurmtune" .Release.Name) | trunc 48 | trimSuffix "-" }}
{{- end }}

{{- define "slurmtune.selector" -}}
app.kubernetes.io/name: slurmtune
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "slurmtune.labels" -}}
{{ include "slurmtune.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "slurmtune.metadata" -}}
name: {{ include "slurmtune.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "slurmtune.labels" . | nindent 2 }}
{{- end }}

{{/* The profile's spec as JSON: Soperator's names, under whatever profile.spec says. */}}
{{- define "slurmtune.profile" -}}
{{- $cluster := .Values.soperator.clusterName }}
{{- $namespace := .Values.soperator.namespace }}
{{- $own := deepCopy .Values.profile.spec }}
{{- $key := dict "namespace" $namespace "name" (printf "%s-rest-jwt-key" $cluster) "key" "rest_jwt.key" }}
{{- $labels := dict "app.kubernetes.io/name" "slurmcluster" "app.kubernetes.io/instance" $cluster "app.kubernetes.io/component" "login" }}
{{- $login := dict "namespace" $namespace "selector" $labels "container" "sshd" "root" "/mnt/jail" }}
{{- /* An operator or command line from before selector cannot read a profile that names no Pod. */}}
{{- $_ := set $login "name" (printf "%s-login-0" $cluster) }}
{{- $spec := dict "tenants" .Values.tenants }}
{{- if not $own.slurm }}
{{- $_ := set $spec "slurm" (dict "url" (printf "http://%s-rest-svc.%s.svc:6820" $cluster $namespace) "jwtKeySecretRef" $key) }}
{{- $_ := set $spec "access" (dict "pod" $login) }}
{{- end }}
{{- range $field, $value := $own }}{{ $_ := set $spec $field $value }}{{ end }}
{{- $_ := set $spec "storage" (merge ($own.storage | default dict) (dict "root" .Values.storageRoot)) }}
{{- toJson $spec }}
{{- end }}

{{/* A role with its binding to the operator. With no namespace, they are cluster-wide. */}}
{{- define "slurmtune.grant" -}}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- $name := printf "%s-%s" (include "slurmtune.name" .top) .name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "slurmtune.labels" .top | nindent 4 }}
rules: {{- .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "slurmtune.labels" .top | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "slurmtune.name" .top }}, namespace: {{ quote .top.Release.Namespace }}}
{{- end }}
