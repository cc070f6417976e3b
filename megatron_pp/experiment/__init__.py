"""A whole run as one value: what the files that it names add to it, and its config.yaml."""
