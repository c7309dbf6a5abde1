"""Image preprocessing and the vision encoder of each architecture."""
