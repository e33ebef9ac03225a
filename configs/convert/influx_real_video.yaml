# All of InFlux-Real, about as large as its download.
video: keep
