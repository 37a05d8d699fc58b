# The Dirichlet-mixture Fisher vector of Dixit et al. (2015), as in their supplement. Needs the extra "deep".

descriptor:
  kind: network
  model: microsoft/resnet-50    # trained on ImageNet's 1,000 object classes
  output: probabilities         # the "bag of semantics"
  sizes: [224, 320]

pca: null                       # the mixture is over the probability vectors themselves

vocabulary:
  size: 32
  samples: 200000

encoder:
  kind: dirichlet

normalize:
  alpha: 0.5

svm:
  c: auto
