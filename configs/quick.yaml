# For a few hundred to a few thousand of your own images, on a laptop:  vocfv run quick --data photos/
# It uses shape and colour descriptors, and distinguishes an image from its mirror image.

image:
  max_side: 400                 # larger images are downscaled to this size
  min_side: 96                  # smaller images are upscaled to this size

descriptor:
  kind: hog
  cell_sizes: [3, 4, 6, 8, 12]
  step: 5
  orientations: 8
  mirror: true                  # mirror-invariant descriptors, which need fewer training examples

pca:
  dim: 77
  whiten: 0.5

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
  hog: {weight: 0.5}            # the descriptor and PCA above
  lines:                        # unsigned edge orientations; this channel is not mirror-invariant
    weight: 0.25
    descriptor: {kind: hog, cell_sizes: [3, 5, 8], step: 6, orientations: 8, signed: false, mirror: false}
    vocabulary: {size: 64, samples: 100000}
  colour:
    weight: 0.25
    descriptor: {kind: colour, cell_sizes: [4, 8], step: 6}
    pca: {dim: 45, whiten: 0}

svm:
  c: auto                       # by cross-validation on the training images

seed: 0
