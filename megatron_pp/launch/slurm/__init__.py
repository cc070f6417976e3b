"""Holds the parts of the SLURM batch script, and the code for its options, set-up lines, container and credentials."""
