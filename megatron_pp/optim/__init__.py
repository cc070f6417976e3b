"""The distributed optimizer (AdamW, Muon or a plug-in), its offloading, and its learning-rate schedule."""
