"""Detects a dead, frozen or hung rank by heartbeats, and ends the job with its name."""
