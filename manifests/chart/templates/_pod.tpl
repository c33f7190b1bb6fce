{{- define "twill.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (default .Chart.AppVersion .Values.image.tag) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "twill.paths" -}}
- {{ printf "--cni-bin-dir=%s" .Values.host.cniBinDir | quote }}
- {{ printf "--cni-conf-dir=%s" .Values.host.cniConfDir | quote }}
{{- end }}

{{- define "twill.placement" -}}
# Twill programs the node's own network, and must start before there is any other.
hostNetwork: true
# It looks for a flanneld or kube-proxy that still runs, so as not to fight it.
hostPID: true
priorityClassName: system-node-critical
tolerations:
  - operator: Exists
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "twill.security" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  seccompProfile: {type: RuntimeDefault}
  # The default SELinux type may not write the node's CNI folders.
  seLinuxOptions: {type: spc_t}
  capabilities:
    drop: [ALL]
    add:
      - NET_ADMIN # links, routes, nftables, IPVS and sysctls
      - DAC_OVERRIDE # CNI folders that are not root's
      {{- if .legacy }}
      - NET_RAW # legacy iptables' socket
      - SYS_CHROOT # running the node's own programs
      {{- end }}
      {{- if .modules }}
      - SYS_MODULE # br_netfilter and two of IPVS's schedulers; the kernel loads the rest by itself
      {{- end }}
      {{- if .bpf }}
      - BPF # loading the fast path
      {{- end }}
{{- end }}

{{- define "twill.mounts" -}}
- {name: state, mountPath: /var/lib/twill}
- {name: socket, mountPath: /run/twill}
- {name: subnet-file, mountPath: /run/flannel}
- {name: cni-data, mountPath: /var/lib/cni}
- {name: cni-bin, mountPath: {{ quote .Values.host.cniBinDir }}}
- {name: cni-conf, mountPath: {{ quote .Values.host.cniConfDir }}}
- {name: sysctls, mountPath: /host/proc/sys/net}
{{- end }}

{{- define "twill.volumes" -}}
# The plugin runs on the node, and shares these with the daemon.
- {name: state, hostPath: {path: /var/lib/twill, type: DirectoryOrCreate}}
- {name: socket, hostPath: {path: /run/twill, type: DirectoryOrCreate}}
- {name: subnet-file, hostPath: {path: /run/flannel, type: DirectoryOrCreate}}
- {name: cni-data, hostPath: {path: /var/lib/cni, type: DirectoryOrCreate}}
- {name: cni-bin, hostPath: {path: {{ quote .Values.host.cniBinDir }}, type: DirectoryOrCreate}}
- {name: cni-conf, hostPath: {path: {{ quote .Values.host.cniConfDir }}, type: DirectoryOrCreate}}
# A container's own /proc/sys is read-only. This opens the network's settings, and no others.
- {name: sysctls, hostPath: {path: /proc/sys/net, type: Directory}}
{{- end }}

{{/* A DaemonSet that runs one command on each node with a label, and is ready once that has succeeded. */}}
{{- define "twill.job" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: twill-{{ .name }}
  namespace: {{ .root.Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: twill-{{ .name }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: twill-{{ .name }}}
    spec:
      nodeSelector: {twill: {{ .name }}}
      automountServiceAccountToken: false
      {{- include "twill.placement" .root | nindent 6 }}
      initContainers:
        - name: {{ .name }}
          {{- include "twill.image" .root | nindent 10 }}
          args:
            {{- toYaml .args | nindent 12 }}
            {{- include "twill.paths" .root | nindent 12 }}
          {{- include "twill.security" (dict "legacy" true) | nindent 10 }}
          volumeMounts:
            - {name: node, mountPath: /host, readOnly: true}
            - {name: node-run, mountPath: /host/run}
            {{- include "twill.mounts" .root | nindent 12 }}
      containers:
        - name: done
          {{- include "twill.image" .root | nindent 10 }}
          args: [idle]
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
      volumes:
        # The node's own portmap and iptables run in its files, and take a lock in /run.
        - {name: node, hostPath: {path: /, type: Directory}}
        - {name: node-run, hostPath: {path: /run, type: Directory}}
        {{- include "twill.volumes" .root | nindent 8 }}
{{- end }}
