# Syn4D with tracks from every fifth frame.
scenes: "syn4d_v1_stride_5/*"
arrays: compact
video: keep
