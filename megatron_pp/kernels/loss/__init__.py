"""The output head fused with its loss, so that the full logits never exist."""
