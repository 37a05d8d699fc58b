# For local features of your own, in an .npy, .npz or HDF5 file for each image:
#   vocfv run precomputed --data features/
# If the files contain positions, try  --set 'append=[position]'  or  --set 'pooling.grids=[[1, 1], [3, 1]]'.

descriptor:
  kind: precomputed

pca:
  dim: 64                       # capped at the descriptor's dimension

vocabulary:
  size: 64
  samples: 250000

encoder:
  kind: fisher

normalize:
  alpha: 0.5
  per_component: true

svm:
  c: auto                       # by cross-validation on the training images

seed: 0
