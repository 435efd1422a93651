# kubectl patch configmap argocd-cm --namespace argocd --patch-file argocd-health.yaml
data:
  resource.customizations.health.slurmtune.dev_FineTuneRun: &work |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "The operator has yet to see this spec."}
    end
    local holds = {}
    for _, condition in ipairs(status.conditions or {}) do
      holds[condition.type] = condition.status == "True"
    end
    local health = holds.Stalled and "Degraded" or holds.Suspended and "Suspended" or holds.Ready and "Healthy"
    return {status = health or "Progressing", message = status.message}
  resource.customizations.health.slurmtune.dev_FineTuneSweep: *work
  resource.customizations.health.slurmtune.dev_FineTuneEndpoint: *work
  resource.customizations.health.slurmtune.dev_SlurmProfile: |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "The operator has yet to see this spec."}
    end
    local ready = status.conditions[1]
    return {status = ready.status == "True" and "Healthy" or "Degraded", message = ready.message}
