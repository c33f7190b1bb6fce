{{- if .Values.back }}
# Hands each node labelled twill=back to flannel and kube-proxy, once they have installed their rules.
{{ include "twill.job" (dict "root" . "name" "back" "args" (list "migrate" "--back" "--wait=30m")) }}
{{- end }}
