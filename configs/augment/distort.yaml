# The lens alone, at the size of the source.
lens:
  mode: radial
