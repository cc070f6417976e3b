"""The sublayers that mix tokens: attention, latent attention and the gated delta net."""
