# Table 1 of Daróczy, Benczúr and Rónyai (2013), column 5: the improved Fisher kernel as run by [5].

data:
  root: data/VOCdevkit/VOC2007
  train: trainval
  test: test

descriptor:
  kind: sift                    # VLFeat's PHOW, then square-rooted (see docs/method.md)
  cell_sizes: [4, 6, 8, 10]
  step: 3                       # "fine sampling"

pca:
  dim: 80                       # 41k = 2 x 256 x 80

vocabulary:
  size: 256                     # Gaussians
  samples: 1000000

encoder:
  kind: fisher
  weights: false

pooling:
  grids: [[1, 1], [2, 2], [3, 1]]  # 8 regions: the whole image, its quarters and 3 horizontal stripes

normalize:
  alpha: 0.5                    # signed square root, then L2

svm:
  c: auto                       # by cross-validation on trainval

seed: 0
