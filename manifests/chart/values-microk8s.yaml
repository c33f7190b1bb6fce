# For MicroK8s without Calico. Its kube-proxy cannot be turned off, so twill is only the pod network.
settings:
  services: "off"
network:
  Network: 10.1.0.0/16
  Backend: {Type: vxlan}
host:
  cniBinDir: /var/snap/microk8s/current/opt/cni/bin
  cniConfDir: /var/snap/microk8s/current/args/cni-network
  kubeletConfig: /var/snap/microk8s/current/credentials/kubelet.config
