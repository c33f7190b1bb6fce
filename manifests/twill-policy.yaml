# Rendered from the chart by `make manifests`.
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: twill-policy
  namespace: kube-system
  labels: {app.kubernetes.io/part-of: twill, app.kubernetes.io/managed-by: Helm}
  annotations: {meta.helm.sh/release-name: "twill", meta.helm.sh/release-namespace: "kube-system"}
data:
  # Each daemon follows this as soon as its kubelet passes it on, with no restart.
  network-policy: "on"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: twill-policy
  labels: {app.kubernetes.io/part-of: twill, app.kubernetes.io/managed-by: Helm}
  annotations: {meta.helm.sh/release-name: "twill", meta.helm.sh/release-namespace: "kube-system"}
rules:
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
  - {apiGroups: [policy.networking.k8s.io], resources: [clusternetworkpolicies], verbs: [list, watch]}
  # Watched only while a policy exists.
  - {apiGroups: [""], resources: [pods, namespaces], verbs: [list, watch]}
  # Watched only until it is installed.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [clusternetworkpolicies.policy.networking.k8s.io]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: twill-policy
  labels: {app.kubernetes.io/part-of: twill, app.kubernetes.io/managed-by: Helm}
  annotations: {meta.helm.sh/release-name: "twill", meta.helm.sh/release-namespace: "kube-system"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: twill-policy}
subjects:
  - {kind: ServiceAccount, name: twill, namespace: kube-system}
