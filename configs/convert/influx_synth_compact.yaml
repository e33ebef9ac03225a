# InFlux-Synth with its sharp geometry, small enough to stream.
fields: [rgb, camera, depth_sharp, normal_sharp]
arrays: compact
