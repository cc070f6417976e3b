"""Tokenizers, and turning documents into token files, ahead of time or in the token cache."""
