apiVersion: v1
kind: Service
metadata: {{- include "slurmtune.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "slurmtune.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- merge (include "slurmtune.metadata" . | fromYaml) (pick .Values.serviceMonitor "labels") | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "slurmtune.selector" . | nindent 6 }}
  endpoints:
    # A series' namespace is its run's, not the operator's.
    - {port: metrics, interval: {{ quote .Values.serviceMonitor.interval }}, honorLabels: true}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- merge (include "slurmtune.metadata" . | fromYaml) (pick .Values.alerts "labels") | toYaml | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "slurmtune.name" . }}-dashboard
  namespace: {{ .Values.dashboard.namespace | default .Release.Namespace | quote }}
  labels:
    {{- include "slurmtune.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  slurmtune.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
