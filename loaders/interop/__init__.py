"""Other projects' interfaces: trainers, and the InFlux leaderboard."""
