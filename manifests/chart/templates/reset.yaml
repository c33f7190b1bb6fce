{{- if .Values.reset }}
# The reset has an account of its own, so that it works after twill's has been deleted.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "twill.metadata" (dict "root" . "name" "twill-reset") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "twill.metadata" (dict "root" . "name" "twill-reset" "cluster" true) | nindent 2 }}
rules:
  # It removes the condition that says that twill is up.
  - {apiGroups: [""], resources: [nodes/status], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "twill.metadata" (dict "root" . "name" "twill-reset" "cluster" true) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: twill-reset}
subjects:
  - {kind: ServiceAccount, name: twill-reset, namespace: {{ .Release.Namespace }}}
---
{{- $args := list "reset" "--force" }}
{{- with get (default dict .Values.settings) "kube-api-url" }}
{{- $args = append $args (print "--kube-api-url=" .) }}
{{- end }}
# Removes twill from each node labelled twill=reset, and cuts off the pods that still run there.
{{ include "twill.job" (dict "root" . "name" "reset" "args" $args "account" "twill-reset") }}
{{- end }}
