# Table 1 of Daróczy, Benczúr and Rónyai (2013), column 1: locality-constrained linear coding as run by [5].

data:
  root: data/VOCdevkit/VOC2007
  train: trainval
  test: test

descriptor:
  kind: sift                    # VLFeat's PHOW, then square-rooted (see docs/method.md)
  cell_sizes: [4, 6, 8, 10]
  step: 3                       # "fine sampling"

pca: null

vocabulary:
  size: 25000                   # k-means words
  samples: 1000000
  max_iter: 8

encoder:
  kind: llc                     # max-pooled
  neighbours: 5
  beta: 1e-4                    # times the trace, added to the diagonal of each local covariance

pooling:
  grids: [[1, 1], [2, 2], [3, 1]]  # 8 regions: the whole image, its quarters and 3 horizontal stripes

normalize:
  alpha: 1                      # L2 normalization only

svm:
  c: auto                       # by cross-validation on trainval

seed: 0
