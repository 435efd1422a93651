{{- if .Values.profile.create }}
apiVersion: slurmtune.dev/v1alpha1
kind: SlurmProfile
metadata:
  name: {{ quote .Values.profile.name }}
  labels: {{- include "slurmtune.labels" . | nindent 4 }}
spec: {{- include "slurmtune.profile" . | fromJson | toYaml | nindent 2 }}
{{- end }}
