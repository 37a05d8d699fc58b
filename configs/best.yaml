# The most accurate hand-crafted config on VOC 2007: fine gradients, coarse gradients and colour, each with its own
# mixture. It learns from the training images and their labels alone.

append: [position, scale]

vocabulary:
  size: 512
  samples: 1000000
  max_iter: 20

encoder:
  kind: fisher
  weights: false

normalize:
  alpha: 0.5
  per_component: true

channels:
  fine:
    weight: 0.45
    descriptor: {kind: hog, cell_sizes: [3, 4, 6], step: 3.5, orientations: 8, mirror: true}
    pca: {dim: 77, whiten: 0.5}
  coarse:
    weight: 0.3
    descriptor: {kind: hog, cell_sizes: [8, 12, 16, 24], step: 8, orientations: 8}
    augment: {train: {flip: true}, test: {flip: true}}
    pca: {dim: 77, whiten: 0.5}
  colour:
    weight: 0.25
    descriptor: {kind: colour, cell_sizes: [4, 8, 12], step: 4}
    pca: {dim: 45}

svm:
  c: 2
