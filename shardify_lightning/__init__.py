"""The callback that Lightning adds to every Trainer, through an entry point.

Other projects' trainers load it too, so it imports neither `shardify`, which is large, nor
`loaders`, which a repository's own package may hide.
"""
