# Experiment 1 of Daróczy, Benczúr and Rónyai (2013), section 3.1: Table 1's column "Exp 1".
# docs/method.md describes how we interpret the details that the paper does not specify.

data:
  root: data/VOCdevkit/VOC2007  # the download directory of `make data`; --data overrides this
  train: trainval               # 5011 images
  test: test                    # 4952 images

descriptor:
  kind: hog                     # 4 x 4 cells x 9 orientations: the paper's 144 dimensions
  cell_sizes: [4, 6, 8, 10]     # the paper's "sub-block sizes": a cell's side in pixels
  step: 3                       # "fine sampling": about 72,000 patches per image

pca:
  dim: 96                       # 144 -> 96

vocabulary:
  size: 512                     # Gaussians, with diagonal covariances
  samples: 3000000              # training descriptors that the PCA and the mixture are fitted to

encoder:
  kind: fisher                  # equations 2.2 to 2.8
  weights: true                 # with the weight gradients (eq. 2.2): 2ND + N - 1 dimensions

normalize:
  alpha: 0.125                  # sign(z)·|z|^alpha, then L2, as in the paper's reference [19]

svm:
  c: 1.0                        # a linear SVM for each class, by LibSVM; the paper gives no C

seed: 0                         # for descriptor sampling and the mixture's initialization
