# For k3s with --flannel-backend=none and --disable-kube-proxy, which then uses CNI's usual folders.
network:
  Network: 10.42.0.0/16
  Backend: {Type: vxlan}
host:
  kubeletConfig: /var/lib/rancher/k3s/agent/kubelet.kubeconfig
