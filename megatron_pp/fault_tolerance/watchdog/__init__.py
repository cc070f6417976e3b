"""Detects a dead, frozen or hung rank by heartbeats, and aborts the job with a message that names it."""
