"""Estimates the FLOPs, time and memory of each part of a model."""
