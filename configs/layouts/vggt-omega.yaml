# The one layout that VGGT-Omega converts every dataset to: --layout vggt-omega:NAME
#
# Its files do not say what they show, so the name does.
scenes: "**"
rgb: images/{frame}.{png,jpg,jpeg,PNG,JPG,JPEG}
names:
  file: image_names.json
  order: listed
intrinsics:
  file: intrinsics.npy
  rows: listed
  numbers: 3x3
  pixel_centres: half-integer
  lens: pinhole
pose:
  file: cam_from_worlds.npy
  rows: listed
  numbers: 3x4
  direction: world-to-camera
  axes: opencv
  unit: 1
depth:
  file: depths/{frame}.exr
  unit: 1
  measures: z
  sky_from: never
neighbours:
  file: ranking.npy
mixed_sizes: true

variants:
  photos: {metric: false, synthetic: false, ordered: false}
  video: {metric: false, synthetic: false, ordered: true}
  metric-photos: {metric: true, synthetic: false, ordered: false}
  metric-video: {metric: true, synthetic: false, ordered: true}
  rendered-photos: {metric: false, synthetic: true, ordered: false}
  rendered-video: {metric: false, synthetic: true, ordered: true}
  metric-rendered-photos: {metric: true, synthetic: true, ordered: false}
  metric-rendered-video: {metric: true, synthetic: true, ordered: true}
