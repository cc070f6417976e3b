"""This package holds what differs between devices: selecting one, managing its memory, and what it supports."""
