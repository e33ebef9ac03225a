"""Which frames each rank gets at each step. Pure: every rank computes the same."""
