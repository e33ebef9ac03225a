# InFlux-Synth for intrinsics training: RGB and cameras, about 0.6 TB.
fields: [rgb, camera]
