"""A small generated release, for the demo, the examples and the tests."""
