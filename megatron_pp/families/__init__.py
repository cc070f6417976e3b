"""Model families. Each has one file, with its layers, its config.json and the names of its weights."""
