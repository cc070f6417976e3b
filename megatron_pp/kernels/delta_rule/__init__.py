"""This package implements the gated delta rule (Gated DeltaNet), the linear attention of hybrid models."""
