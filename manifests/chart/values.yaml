image:
  # The name in the archive that `make image` builds. The tag is by default the chart's appVersion.
  repository: localhost/twill
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Flags of `twill daemon`, such as `services: "off"` beside kube-proxy, or `external-ip-ranges: none`.
settings:
  ip-masq: true

# The network config, or a part of one, such as {Backend: {Type: host-gw}}. What it lacks is found in the cluster.
network: {}

# Where the node has these.
host:
  cniBinDir: /opt/cni/bin
  cniConfDir: /etc/cni/net.d
  # Only the API server's address is read from it. With "", set kube-api-url in the settings.
  kubeletConfig: /etc/kubernetes/kubelet.conf
  # Lets twill run the node's own iptables-legacy. Turn it off where no node has legacy rules.
  legacyIptables: true
  # The udp backend needs it, and so does wireguard on a kernel without its own.
  tun: true
  # Lets twill load kernel modules. Turn it off where each node loads br_netfilter at boot, and ip_vs_lblc or ip_vs_lblcr if you use them.
  modules: true
  # Lets twill load the fast path. Backend.FastPath in the network above implies it.
  bpf: false

# Render the daemon, and the jobs that run on nodes labelled twill=back and twill=reset.
daemon: true
back: false
reset: false

healthPort: 7119
maxUnavailable: 1
resources:
  requests: {cpu: 50m, memory: 64Mi}
