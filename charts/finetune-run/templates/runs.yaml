{{- $kinds := dict "runs" "FineTuneRun" "sweeps" "FineTuneSweep" "endpoints" "FineTuneEndpoint" }}
{{- range $name, $_ := .Values.rerun }}
{{- if not (or (hasKey $.Values.runs $name) (hasKey $.Values.sweeps $name) (hasKey $.Values.endpoints $name)) }}
{{- fail (printf "rerun names %s, which is not among runs, sweeps or endpoints" $name) }}
{{- end }}
{{- end }}
{{- /* Nothing here depends on the time, the revision or the chart's version, so a resync changes nothing. */}}
{{- range $section, $kind := $kinds }}
{{- range $name, $own := get $.Values $section }}
{{- $annotations := deepCopy $.Values.annotations }}
{{- with get $.Values.rerun $name }}{{ $_ := set $annotations "slurmtune.dev/rerun" (toString .) }}{{ end }}
{{- $defaults := deepCopy $.Values.defaults }}
{{- if eq $section "sweeps" }}{{ $defaults = dict "template" $defaults }}{{ end }}
{{- if eq $section "endpoints" }}{{ $defaults = pick $defaults "profile" "scheduling" "env" }}{{ end }}
---
apiVersion: slurmtune.dev/v1alpha1
kind: {{ $kind }}
metadata:
  name: {{ quote $name }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{ merge (dict "app.kubernetes.io/instance" $.Release.Name) $.Values.labels | toJson }}
  {{- with $annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec: {{ mergeOverwrite $defaults ($own | default dict) | toJson }}
{{- end }}
{{- end }}
