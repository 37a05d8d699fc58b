# Fisher vectors on the patch features of DINOv2 (Oquab et al. 2024), fused with its pooled output. Needs the extra
# "deep". The network was trained on other data, so this is not comparable with the hand-crafted configs.

descriptor:                     # both channels come from one forward pass
  kind: network
  model: facebook/dinov2-base
  sizes: [280]                  # the image is scaled to the area of 280 x 280: about 400 patches

channels:
  patches:
    weight: 0.8
    descriptor: {output: features}      # 768 values for each patch of 14 x 14 pixels
    pca: {dim: 384}
    vocabulary: {size: 128, samples: 300000}
    encoder: {kind: fisher, weights: false}
    normalize: {alpha: 0.5, per_component: true}
  pooled:                               # the vector of deep-probe
    weight: 0.2
    descriptor: {output: pooled}
    pca: null
    vocabulary: {size: 1}
    encoder: {kind: vlad}
    normalize: {alpha: 1}

svm:
  loss: squared                 # the loss, C and the weights were selected on the val split
  c: 30
