"""The kernels of an optimizer step: AdamW, and Muon's orthogonalisation."""
