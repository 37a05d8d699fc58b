# The fastest config that exceeds the paper's best mAP on VOC 2007: gradient and colour descriptors on a sparse grid.

append: [position, scale]

vocabulary:
  size: 128
  samples: 200000
  max_iter: 15

encoder:
  kind: fisher
  weights: false

normalize:
  alpha: 0.5
  per_component: true

channels:
  hog:
    weight: 0.7
    descriptor: {kind: hog, cell_sizes: [4, 6, 8, 12], step: 8, orientations: 8, mirror: true}
    pca: {dim: 77, whiten: 0.5}
  colour:
    weight: 0.3
    descriptor: {kind: colour, cell_sizes: [4, 8], step: 8}
    pca: {dim: 45}

svm:
  c: 2
