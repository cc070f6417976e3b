"""The files that hold tokens and text, on a disk or in an object store."""
