"""Read-only checks that name the cause of CPU and cgroup trouble."""
