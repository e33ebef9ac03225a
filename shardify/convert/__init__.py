"""Converting: plan, encode, pack, resume."""
