"""Keeps host services and interrupts off exclusive CPUs, and can put everything back."""
