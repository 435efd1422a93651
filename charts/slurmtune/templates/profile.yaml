{{- if .Values.profile.create }}
apiVersion: slurmtune.dev/v1alpha1
kind: SlurmProfile
metadata:
  name: {{ quote .Values.profile.name }}
  labels: {{- include "slurmtune.labels" . | nindent 4 }}
  {{- if not (.Capabilities.APIVersions.Has "slurmtune.dev/v1alpha1") }}
  {{- /* Helm cannot even read a profile before its CRD is there. So the first is a hook, which an upgrade adopts. */}}
  annotations:
    helm.sh/hook: post-install,post-upgrade
    meta.helm.sh/release-name: {{ quote .Release.Name }}
    meta.helm.sh/release-namespace: {{ quote .Release.Namespace }}
  {{- end }}
spec: {{- include "slurmtune.profile" . | fromJson | toYaml | nindent 2 }}
{{- end }}
