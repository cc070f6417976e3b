"""Supervised fine-tuning (SFT): renders chats with their template, and finds the responses that are trained on."""
