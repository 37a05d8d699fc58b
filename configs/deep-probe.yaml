# The baseline for deep-fv: a linear probe of the same network. Needs the extra "deep".

descriptor:
  kind: network
  model: facebook/dinov2-base
  output: pooled                # the class token and the mean patch
  sizes: [280]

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
