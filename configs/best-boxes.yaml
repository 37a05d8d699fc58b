# `best` plus a window classifier that is trained on the data set's bounding boxes. `predict` needs no boxes.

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
    weight: 0.4
    descriptor: {kind: hog, cell_sizes: [3, 4, 6], step: 3.5, orientations: 8, mirror: true}
    pca: {dim: 77, whiten: 0.5}
  coarse:
    weight: 0.35
    descriptor: {kind: hog, cell_sizes: [8, 12, 16, 24], step: 8, orientations: 8}
    augment: {train: {flip: true, crops: 1}, test: {flip: true, crops: 1}}
    pca: {dim: 77, whiten: 0.5}
  unsigned:
    weight: 0.15
    descriptor: {kind: hog, cell_sizes: [4, 6, 10], step: 8, orientations: 8, signed: false}
    augment: {train: {flip: true}, test: {flip: true}}
    pca: {dim: 77, whiten: 0.5}
    vocabulary: {size: 256, samples: 500000}
  colour:
    weight: 0.2
    descriptor: {kind: colour, cell_sizes: [4, 8, 12], step: 4}
    pca: {dim: 45}
  # Two small channels for the windows. They append no position, because a window can be anywhere.
  parts:
    weight: 0.07
    descriptor: {kind: hog, cell_sizes: [3, 4, 6, 9], step: 6, orientations: 8, mirror: true}
    pca: {dim: 47, whiten: 0.5}
    append: [scale]
    vocabulary: {size: 128, samples: 200000, max_iter: 15}
  tints:
    weight: 0.03
    descriptor: {kind: colour, cell_sizes: [4, 8], step: 8}
    pca: {dim: 23}
    append: [scale]
    vocabulary: {size: 64, samples: 200000, max_iter: 15}

windows:
  channels: [parts, tints]

svm:
  loss: squared
  c: 50
