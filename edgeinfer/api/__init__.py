"""The public Python interface: models, sessions, packing and diagnostics."""
