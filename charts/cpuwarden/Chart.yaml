apiVersion: v2
name: cpuwarden
description: Exclusive CPUs for Kubernetes containers, proved from the kernel
type: application
version: 0.2.0
appVersion: 0.2.0
