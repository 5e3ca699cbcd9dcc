apiVersion: v2
name: gpumemd
description: GPU memory as a service of the node, so that training state outlives its process
type: application
version: 0.1.0
appVersion: 0.1.0
# For DaemonSets that start the new pod before they end the old one.
kubeVersion: ">=1.25.0-0"
