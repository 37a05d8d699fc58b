# The baseline for semantic-fv and dmm-fv: a linear probe of the same network. Needs the extra "deep".

descriptor:
  kind: network
  model: microsoft/resnet-50
  output: pooled                # the mean of the last layer, which is the input of the network's classifier
  sizes: [224, 320]

pca: null

vocabulary:
  size: 1                       # with one word, VLAD is the image's descriptor minus the training mean

encoder:
  kind: vlad

normalize:
  alpha: 1

svm:
  loss: logistic
  c: auto
