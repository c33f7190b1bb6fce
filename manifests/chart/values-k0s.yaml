# For k0s with the network provider `custom`, and kube-proxy disabled.
network:
  Network: 10.244.0.0/16
  Backend: {Type: vxlan}
