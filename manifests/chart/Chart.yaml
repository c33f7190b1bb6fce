apiVersion: v2
name: twill
description: A flat pod network with service routing, in place of flannel and kube-proxy
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
