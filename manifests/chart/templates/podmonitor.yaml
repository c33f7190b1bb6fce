{{- $monitor := default dict .Values.podMonitor }}
{{- if and .Values.daemon $monitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: twill
  namespace: {{ .Release.Namespace }}
  labels: {{ default dict $monitor.labels | toJson }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: twill}
  podMetricsEndpoints:
    - port: metrics
      {{- with $monitor.interval }}
      interval: {{ quote . }}
      {{- end }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
