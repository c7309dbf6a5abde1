"""Errors, options, result types and process-level utilities, which every other layer may import."""
