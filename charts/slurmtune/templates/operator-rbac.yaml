{{- define "slurmtune.rules.profiles" -}}
- {apiGroups: [slurmtune.dev], resources: [slurmprofiles], verbs: [get, list, watch]}
- {apiGroups: [slurmtune.dev], resources: [slurmprofiles/status], verbs: [update]}
{{- end }}

{{- define "slurmtune.rules.runs" -}}
- {apiGroups: [slurmtune.dev], resources: [finetuneruns], verbs: [get, list, watch, patch, create, delete]}
- {apiGroups: [slurmtune.dev], resources: [finetunesweeps], verbs: [get, list, watch]}
- {apiGroups: [slurmtune.dev], resources: [finetuneendpoints], verbs: [get, list, watch, patch]}
- {apiGroups: [slurmtune.dev], resources: [finetuneruns/status, finetunesweeps/status, finetuneendpoints/status], verbs: [update]}
- {apiGroups: [""], resources: [services], verbs: [get, create]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [get, create, delete]}
- {apiGroups: [""], resources: [secrets], verbs: [get]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}

{{- define "slurmtune.rules.lease" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [slurmtune-operator], verbs: [get, update]}
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata: {{- include "slurmtune.metadata" . | nindent 2 }}
{{- if .Values.rbac.create }}
{{ include "slurmtune.grant" (dict "top" . "name" "profiles" "rules" (include "slurmtune.rules.profiles" .)) }}
{{ include "slurmtune.grant" (dict "top" . "name" "lease" "namespace" .Release.Namespace "rules" (include "slurmtune.rules.lease" .)) }}
{{- range .Values.watchNamespaces | default (list "") }}
{{ include "slurmtune.grant" (dict "top" $ "name" "runs" "namespace" . "rules" (include "slurmtune.rules.runs" $)) }}
{{- end }}
{{- if and .Values.watchNamespaces .Values.profile.create }}
{{- $slurm := (include "slurmtune.profile" . | fromJson).slurm }}
{{- with $slurm.jwtKeySecretRef | default $slurm.tokenSecretRef }}
{{- $rules := printf "- {apiGroups: [\"\"], resources: [secrets], resourceNames: [%q], verbs: [get]}" .name }}
{{ include "slurmtune.grant" (dict "top" $ "name" "key" "namespace" .namespace "rules" $rules) }}
{{- end }}
{{- end }}
{{- end }}
