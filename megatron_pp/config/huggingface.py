"""The key that names a pretrained model."""

KEY = "model_cfg.pretrained"
