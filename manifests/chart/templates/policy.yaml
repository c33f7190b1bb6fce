{{- $mode := include "twill.policy" . }}
{{- if eq $mode "on" }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "twill.metadata" (dict "root" . "name" "twill-policy" "cluster" true) | nindent 2 }}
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
  {{- include "twill.metadata" (dict "root" . "name" "twill-policy" "cluster" true) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: twill-policy}
subjects:
  - {kind: ServiceAccount, name: twill, namespace: {{ .Release.Namespace }}}
---
{{- end }}
{{- if $mode }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "twill.metadata" (dict "root" . "name" "twill-policy") | nindent 2 }}
data:
  # Each daemon follows this as soon as its kubelet passes it on, with no restart.
  network-policy: {{ quote $mode }}
{{- end }}
