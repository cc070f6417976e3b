"""Provides fault tolerance: it detects dead, hung, slow and faulty ranks, and saves a run that is told to stop."""
