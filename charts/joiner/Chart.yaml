apiVersion: v2
name: joiner
description: Launches, registers, counts, drains and collects Kubernetes nodes through Karpenter's API
type: application
version: 0.1.0
appVersion: 0.1.0
