"""Fault tolerance: detecting failed hardware, so that a run can go on without it."""
