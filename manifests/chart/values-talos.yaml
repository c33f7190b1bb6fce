# For Talos with the CNI `none`, and kube-proxy disabled.
settings:
  # KubePrism, the balancer for the API server that each node has.
  kube-api-url: https://localhost:7445
network:
  Network: 10.244.0.0/16
  Backend: {Type: vxlan}
host:
  # Talos starts no container that asks for SYS_MODULE.
  modules: false
  legacyIptables: false
