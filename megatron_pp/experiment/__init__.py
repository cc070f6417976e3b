"""This package defines `Experiment`, completes it from the files that it names, and stores it as config.yaml."""
