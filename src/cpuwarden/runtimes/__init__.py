"""Who starts containers: the built-in process runtime, or a kubelet seen over NRI or CRI."""
