"""What adapters share: readers of archives, pictures and poses, and the rules for splits."""
