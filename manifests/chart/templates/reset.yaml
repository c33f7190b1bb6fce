{{- if .Values.reset }}
# Removes twill from each node labelled twill=reset, and cuts off the pods that still run there.
{{ include "twill.job" (dict "root" . "name" "reset" "args" (list "reset" "--force")) }}
{{- end }}
