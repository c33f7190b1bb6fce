{{- if .Values.daemon }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: twill
  namespace: {{ .Release.Namespace }}
data:
  # Flags of `twill daemon`. After a change: kubectl -n {{ .Release.Namespace }} rollout restart daemonset twill
  twill.yaml: |
    {{- toYaml .Values.settings | nindent 4 }}
  # The network config, or a part of one. What it lacks is found in the cluster.
  net-conf.json: {{ empty .Values.network | ternary "" (toJson .Values.network) | quote }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: twill
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: twill}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: {{ .Values.maxUnavailable }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: twill}
      annotations: {twill/settings: {{ toJson .Values.settings | sha256sum | trunc 16 | quote }}}
    spec:
      serviceAccountName: twill
      {{- include "twill.placement" . | nindent 6 }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/os, operator: In, values: [linux]}
                  # For a takeover node by node, and the ways back and out.
                  - {key: twill, operator: NotIn, values: ["off", back, reset]}
      containers:
        - name: twill
          {{- include "twill.image" . | nindent 10 }}
          args:
            - daemon
            - --kube-subnet-mgr
            - --config=/etc/twill/twill.yaml
            - --net-config-path=/etc/twill/net-conf.json
            - --healthz-ip=127.0.0.1
            - --healthz-port={{ .Values.healthPort }}
            {{- include "twill.paths" . | nindent 12 }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: {{ .Values.healthPort }}, path: /readyz}
            periodSeconds: 2
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: {{ .Values.healthPort }}, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          {{- include "twill.security" (dict "legacy" .Values.host.legacyIptables "modules" .Values.host.modules "bpf" (or .Values.host.bpf (dig "Backend" "FastPath" false .Values.network))) | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/twill, readOnly: true}
            - {name: kube-proxy, mountPath: /var/lib/kube-proxy, readOnly: true}
            {{- include "twill.mounts" . | nindent 12 }}
            {{- if .Values.host.kubeletConfig }}
            - {name: kubelet-config, mountPath: /etc/kubernetes/kubelet.conf, readOnly: true}
            {{- end }}
            {{- if .Values.host.legacyIptables }}
            - {name: programs, mountPath: /host/usr, readOnly: true}
            - {name: xtables-lock, mountPath: /host/run/xtables.lock}
            {{- end }}
            {{- if .Values.host.tun }}
            - {name: tun, mountPath: /dev/net}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: twill}}
        {{- include "twill.volumes" . | nindent 8 }}
        # The API server's cluster IP does not work before twill does, so its address is read from one of these.
        {{- if .Values.host.kubeletConfig }}
        - {name: kubelet-config, hostPath: {path: {{ quote .Values.host.kubeletConfig }}}}
        {{- end }}
        - {name: kube-proxy, configMap: {name: kube-proxy, optional: true}}
        {{- if .Values.host.legacyIptables }}
        # Legacy iptables has no netlink interface, so the node's own program reads and removes those rules.
        - {name: programs, hostPath: {path: /usr, type: Directory}}
        - {name: xtables-lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
        {{- end }}
        {{- if .Values.host.tun }}
        # The TUN device of the udp backend, and of wireguard-go.
        - {name: tun, hostPath: {path: /dev/net, type: DirectoryOrCreate}}
        {{- end }}
{{- end }}
