# Runs from Git, by Argo CD. The repository holds a copy of charts/finetune-run. For health, see argocd-health.yaml.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: runs, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/training.git
    targetRevision: main
    path: charts/finetune-run
    helm:
      valuesObject:
        runs:
          first:
            model: {source: Qwen/Qwen3-0.6B}
            datasets: [{source: yahma/alpaca-cleaned}]
  destination: {server: "https://kubernetes.default.svc", namespace: default}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
