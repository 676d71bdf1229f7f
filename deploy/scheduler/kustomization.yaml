# A second stock kube-scheduler with the extender beside it. Apply deploy/ first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: cpuwarden
resources:
  - rbac.yaml
  - deployment.yaml
configMapGenerator:
  # Not the lease's name: kustomize would add its hash to that too, in the role's resourceNames.
  - name: cpuwarden-scheduler-config
    files:
      - scheduler.yaml
images:
  # Keep this at the minor version of the cluster's API server.
  - name: registry.k8s.io/kube-scheduler
    newTag: v1.34.3
