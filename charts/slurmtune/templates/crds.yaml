{{- /*
Helm installs crds/ before it reads the profile, but never upgrades it. Helm 4 applies a hook over what exists.
Helm 3 cannot, so there the CRDs join the release, with --take-ownership at its first upgrade.
The lookup finds nothing under `helm template`: Argo CD applies crds/ itself, and would delete a hook's object.
*/}}
{{- $isLive := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "finetuneruns.slurmtune.dev" }}
{{- $appliesHooks := semverCompare ">=4.0.0-0" .Capabilities.HelmVersion.Version }}
{{- if and .Values.upgradeCrds $isLive (or $appliesHooks .Release.IsUpgrade) }}
{{- range $file := .Files.Glob "crds/*.yaml" }}
{{- $definition := toString $file | fromYaml }}
{{- if $appliesHooks }}{{ $_ := set $definition.metadata.annotations "helm.sh/hook" "pre-install,pre-upgrade" }}{{ end }}
---
{{ toYaml $definition }}
{{- end }}
{{- end }}
