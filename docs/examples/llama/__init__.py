"""Llama and its relatives, for chat.py: the model, its files, its text, and generation."""
