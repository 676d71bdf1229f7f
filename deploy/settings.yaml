# Running agents take up a change with no restart. The cgroup root, driver and reservations are the kubelet's.
apiVersion: v1
kind: ConfigMap
metadata:
  name: cpuwarden-settings
  namespace: cpuwarden
data:
  settings.yaml: |
    apiVersion: cpuwarden/v1
    kind: WardenConfiguration
    cpuManagerPolicy: static
    # cpuManagerPolicyOptions:
    #   full-pcpus-only: "true"
    # topologyManagerPolicy: single-numa-node
    # isolateHost: true
    # isolateIRQs: true
