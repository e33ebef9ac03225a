# For ClipLoader.from_file: rendered and real zooms, with a new shape at each step.
data:
  shards/synth:
    weight: 3
    sampling: gaps
    clip_stride: [1, 4]
  shards/real:
    weight: 1
    split: val
    weight_by: scene
fields: [rgb, rays]
clip_length: [2, 4]
frames_per_batch: 48
size: {width: 518, aspect: [0.5, 1], multiple: 14}
steps_per_epoch: 1000
