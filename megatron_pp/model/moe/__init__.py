"""The mixture-of-experts sublayer: its router and its experts."""
