{{/*
"on" or "off", or empty for off where nothing has been chosen. Unasked, it is on only for a cluster that is seen to have no
twill yet. `helm template` sees no cluster, and so cannot tell an install from an upgrade.
*/}}
{{- define "twill.policy" -}}
{{- $asked := dig "networkPolicy" "auto" .Values.AsMap }}
{{- $asked = get (default dict .Values.settings) "network-policy" | default (toString $asked) }}
{{- $home := .Release.Namespace }}
{{- if has $asked (list "on" "true") }}on
{{- else if has $asked (list "off" "false") }}off
{{- else if .Values.daemon }}
{{- $before := dig "data" "network-policy" "" (lookup "v1" "ConfigMap" $home "twill-policy") }}
{{- if $before }}{{ $before }}
{{- else if and .Release.IsInstall (lookup "v1" "Namespace" "" "kube-system") (not (lookup "apps/v1" "DaemonSet" $home "twill")) }}on
{{- end }}
{{- end }}
{{- end }}
