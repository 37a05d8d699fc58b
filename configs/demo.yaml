# The config of `vocfv demo`: the stages of Exp 1, sized for a small synthetic data set.
descriptor: {kind: hog, cell_sizes: [4, 6], step: 3}
pca: {dim: 48}
vocabulary: {size: 32, samples: 60000}
encoder: {kind: fisher}
normalize: {alpha: 0.5}
svm: {c: 10}
seed: 0
