"""This package holds the kernels of an optimizer step: fused AdamW, and Muon's orthogonalisation."""
