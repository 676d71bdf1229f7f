# The agent on every Linux node. docs/deploying.md explains each part.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - rbac.yaml
  - settings.yaml
  - daemonset.yaml
  - release.yaml
  - reports
