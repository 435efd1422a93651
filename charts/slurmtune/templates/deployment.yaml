apiVersion: apps/v1
kind: Deployment
metadata: {{- include "slurmtune.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "slurmtune.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "slurmtune.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "slurmtune.name" . }}
      enableServiceLinks: false
      {{- range $field, $value := pick .Values "nodeSelector" "tolerations" "priorityClassName" }}
      {{- if $value }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "slurmtune.selector" . | nindent 14 }}
      containers:
        - name: operator
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --poll-seconds={{ .Values.pollSeconds }}
            - --lease-seconds={{ .Values.leaseSeconds }}
            - --liveness=http://0.0.0.0:8080/healthz
            - --metrics=0.0.0.0:9090
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
          {{- with .Values.env }}
          env: {{ toJson . }}
          {{- end }}
          ports:
            - {name: health, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          startupProbe: {httpGet: {path: /healthz, port: health}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {httpGet: {path: /healthz, port: health}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: health}, timeoutSeconds: 5, failureThreshold: 6}
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: {{ prepend .Values.volumeMounts (dict "name" "tmp" "mountPath" "/tmp") | toJson }}
      volumes: {{ prepend .Values.volumes (dict "name" "tmp" "emptyDir" (dict "sizeLimit" "64Mi")) | toJson }}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "slurmtune.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "slurmtune.selector" . | nindent 6 }}
{{- end }}
