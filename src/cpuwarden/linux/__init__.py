"""The kernel and systemd."""
