# For comparison with dmm-fv and semantic-fv: the Gaussian Fisher vector on probabilities. Needs the extra "deep".

descriptor:
  kind: network
  model: microsoft/resnet-50    # trained on ImageNet's 1,000 object classes
  output: probabilities
  sizes: [224, 320]

pca:
  dim: 256

vocabulary:
  size: 32
  samples: 200000

encoder:
  kind: fisher
  weights: false

normalize:
  alpha: 0.5

svm:
  c: auto
