# The preset `any_lens`: the official recipe, with a mix of lens models and no black border.
preset: influx_pp
lens:
  mode: {pinhole: 0.1, radtan: 0.3, fisheye: 0.2, eucm: 0.2, division: 0.2}
  no_border: true
