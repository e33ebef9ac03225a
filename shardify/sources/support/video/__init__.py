"""Reading video files: their frames, or runs of them that are kept as they are."""
