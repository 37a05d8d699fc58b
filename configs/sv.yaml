# Table 1 of Daróczy, Benczúr and Rónyai (2013), column 2: super-vector coding as run by [5].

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
  size: 1024                    # k-means words
  samples: 1000000

encoder:
  kind: super-vector
  s: 0.1                        # the weight of the word counts; selected on the val split

pooling:
  grids: [[1, 1], [2, 2], [3, 1]]  # 8 regions: the whole image, its quarters and 3 horizontal stripes

normalize:
  alpha: 1                      # L2 normalization only

svm:
  c: auto                       # by cross-validation on trainval

seed: 0
