"""`python -m shardify`."""

from shardify.cli import main

main()
