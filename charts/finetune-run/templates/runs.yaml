{{- range $name, $_ := .Values.rerun }}
{{- if not (hasKey $.Values.runs $name) }}{{ fail (printf "rerun names %s, which is not among runs" $name) }}{{ end }}
{{- end }}
{{- /* Nothing here depends on the time, the revision or the chart's version, so a resync changes nothing. */}}
{{- range $name, $spec := .Values.runs }}
{{- $annotations := deepCopy $.Values.annotations }}
{{- with get $.Values.rerun $name }}{{ $_ := set $annotations "slurmtune.dev/rerun" (toString .) }}{{ end }}
---
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata:
  name: {{ quote $name }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{ merge (dict "app.kubernetes.io/instance" $.Release.Name) $.Values.labels | toJson }}
  {{- with $annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec: {{ mergeOverwrite (deepCopy $.Values.defaults) ($spec | default dict) | toJson }}
{{- end }}
