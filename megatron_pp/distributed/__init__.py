"""Connects the processes of a job: their rendezvous, their process groups and the device mesh that they form."""
