"""Runs the tests marked `lab` on a real kernel, in throw-away QEMU guests. See docs/lab.md."""
