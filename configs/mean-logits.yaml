# For comparison with dmm-fv and semantic-fv: the mean of the patches' logits. Needs the extra "deep".

descriptor:
  kind: network
  model: microsoft/resnet-50
  output: logits
  sizes: [224, 320]

pca: null

vocabulary:
  size: 1                       # with one word, VLAD is the image's mean descriptor minus the training mean
  samples: 200000

encoder:
  kind: vlad

normalize:
  alpha: 1

svm:
  c: auto
