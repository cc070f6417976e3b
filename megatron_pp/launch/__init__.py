"""Starting a run: recipes, their command line, and the SLURM job script."""
