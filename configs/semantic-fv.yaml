# The semantic Fisher vector of Dixit et al. (2015). Needs the extra "deep".

descriptor:
  kind: network
  model: microsoft/resnet-50    # trained on ImageNet's 1,000 object classes
  output: log-probabilities     # a natural parameter of each patch's class probabilities; or log-ratios, logits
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
