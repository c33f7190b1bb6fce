# For RKE2 with `cni: none` and `disable-kube-proxy: true`.
network:
  Network: 10.42.0.0/16
  Backend: {Type: vxlan}
