"""The gated delta rule, which is the linear attention of hybrid models."""
