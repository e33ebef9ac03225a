# A small copy of InFlux-Synth's shards: give those as SOURCE.
fields: [rgb, camera, depth_sharp, normal_sharp]
arrays: compact
max_side: 640
