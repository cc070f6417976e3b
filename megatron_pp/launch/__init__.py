"""Launches a run: it loads recipes, reads their command line, starts the ranks and writes the SLURM job script."""
