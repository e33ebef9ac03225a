"""What every other package uses: errors, settings, keyed randomness and registries."""
