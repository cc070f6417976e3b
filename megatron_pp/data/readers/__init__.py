"""Reads documents, chats and token ids from users' files: text, JSON, CSV, Parquet and Arrow."""
