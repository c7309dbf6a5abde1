"""User-supplied images: validation, decoding and resizing."""
