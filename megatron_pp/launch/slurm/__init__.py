"""The SLURM batch script: its parts, options, set-up lines, container and credentials."""
