"""Structured output: JSON schema constraints, tool calls and reasoning blocks."""
