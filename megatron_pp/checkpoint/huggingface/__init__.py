"""Imports and exports Hugging Face models and peft adapters."""
