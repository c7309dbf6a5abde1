"""Converts logits to tokens and text: sampling, stop conditions and output processing."""
