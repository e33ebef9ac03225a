"""Looking after finished datasets: describe, verify, copy, publish."""
