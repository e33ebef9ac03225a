# The official recipe, with tangential distortion too.
preset: influx_pp
lens:
  mode: radtan
