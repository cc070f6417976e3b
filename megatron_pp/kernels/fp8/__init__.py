"""FP8 casts and matmuls, for dense layers and for experts."""
