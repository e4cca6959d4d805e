# For clusters that have no RuntimeClass `nvidia`, and whose GPU nodes run every container with
# NVIDIA's runtime.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../gpu
patches:
  - target: {kind: DaemonSet, name: weightlift-worker}
    patch: |
      - {op: remove, path: /spec/template/spec/runtimeClassName}
