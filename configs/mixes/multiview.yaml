# For ClipLoader.from_file. `python examples/multiview_data.py` renders these three datasets.
data:
  shards/rig: {weight: 2, depth_quantile: 0.98}  # three synchronised cameras, with depth_sharp
  shards/video: {weight: 2, sampling: gaps, clip_stride: [1, 3], max_depth: 30}
  shards/photos: {weight: 1, sampling: nearby}  # no order, no depth, and no metres
views: [1, 2]
fill_views: true
clip_length: [2, 3]
frames_per_batch: 24
steps_per_epoch: 1000
size: {width: 98, aspect: [0.5, 1], multiple: 14}
augment: {flip: true, rectify: true}
optional_fields: [depth, points, sky]
prefer: {depth: depth_sharp}
normalise: true
