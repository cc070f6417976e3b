"""This package fuses the output head with its loss, so that the full logits are never held in memory."""
