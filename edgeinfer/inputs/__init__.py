"""Converts a prompt (text, messages, token ids, images or embeddings) to model inputs."""
