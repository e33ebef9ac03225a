# InFlux-Real for validation.
only_split: val
max_side: 1280
