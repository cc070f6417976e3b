"""The data loader: blends datasets, packs sequences into batches, and keeps the state that a resume needs."""
