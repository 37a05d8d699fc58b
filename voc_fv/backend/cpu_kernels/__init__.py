"""Numba implementations of the CPU kernels. `array_kernels` is the reference for the kernels that all devices have.

Modules
    - `patches` computes dense descriptors, and `pca_projection` applies PCA to them.
    - `feature_maps` has the feature maps that are applied to rows before scoring.
    - `inverted_index` finds the nearest words for LLC, and `llc_codes` computes the codes.
    - `linear` is the int16 linear layer of pretrained networks.
    - `patch_statistics` computes patch scores for evidence maps, and the Fisher vectors of windows.
    - `simd` has the vector intrinsics, and `jit` the compilation decorators.
    - `posteriors`, `product`, `sparse_softmax` and `anchors` implement the posterior kernel. It dominates the run time,
      and the rest of this note describes it.

Problem
    For T rows x_t and K components, compute Σ_t γ_tk and Σ_t γ_tk·φ(x_t), where γ_t is the softmax of row t's scores.
    Of 512 posteriors only a few are not negligible, so only the scoring step has to visit every component.

Terms
    feature map φ      The function of a row in which its scores are linear: [x, x²] for Gaussians, x for k-means, and
                       log x for Dirichlet mixtures. score = φ(x)·slopes + offset, in nats. φ(x) has L features.
    max score          A row's highest score over the components.
    pruning threshold  A posterior is set to zero if its score is more than this far below the row's max score: 13 nats.
    low-mass           A component whose posteriors sum to almost zero over an image. It still matters to a Fisher
                       vector, because a power of 0.125 turns 1e-8 into 0.1. So in encoding each component's threshold
                       starts at 25 nats, and decreases once the component has a posterior that dominates smaller ones.
    sensitivity        How much a component's score changes when a row changes by its own magnitude. Rounding errors
                       are proportional to it.
    ill-conditioned    A component that is too sensitive (a Gaussian too narrow) to be scored in the current precision.
    anchor             A patch of a dense grid that is scored against every component. Its shortlist holds the
                       components that score close to its max score (`anchors.compute_shortlist_thresholds`).
    candidates         The components that a batch is scored against: all, or the shortlists of the adjacent anchors.
    mask               A subset of a batch's rows, as the 64 bits of an integer.

Steps, for each batch of 64 rows
    1. Apply the feature map in float32. Rows are centered on the model's mean, so that their squares stay precise.
    2. Score the candidates (`product.compute_scores`): in int16 where the CPU is faster at that, with an error of
       about 1e-5 of the sensitivity; otherwise in float32, with about 1e-6.
    3. Defer the rows that are within the threshold of an ill-conditioned component, too large for int16, or not finite.
    4. Keep the components that have a row within their threshold, each with its mask
       (`sparse_softmax.prune_components`).
    5. After int16, recompute in float32 the scores within 3 nats of the max score
       (`sparse_softmax.rescore_top_scores`).
    6. Take the softmax over the remaining components, and accumulate the weighted features: in float32 within a call,
       which has thousands of rows, and in float64 across calls. On request, the posteriors are also written out
       (`sparse_softmax.write_assignments`).
    The deferred rows then go through the same steps in float64, as do all rows of a float64 model.

Anchor pruning
    Rows that come with a `Lattice` go through these steps in two rounds, each with a `ScoringPlan` that orders its
    rows. The first round scores the anchors. The second scores the patches between them, in strips, so that the patches
    of a batch are adjacent and share most of their candidates. A patch is still scored against every component if an
    adjacent anchor is missing or was deferred, or if two opposite anchors disagree. Ill-conditioned components are
    always candidates. A patch whose best component is not a candidate is misassigned, and that error exceeds all
    rounding errors: so the pruning threshold is 10 nats, and step 5 is skipped.

Compilation
    Compile time delays a user's first run, so each `kernel` is small: its caller allocates with NumPy, and its parts
    are `kernel_subroutine` functions. Each combination of argument types is compiled separately, so the wrappers always
    pass the same types. Indices are cast to np.uint64 where that removes Numba's check for negative indices.

Testing a change
    `pytest -k "posteriors or anchors or fisher"` compares all three precisions with a dense softmax, and the Fisher
    vector with scikit-image's. Kernels do not check bounds, so test sizes on both sides of 64 rows, 6 components and 96
    columns. `make bench SECTIONS="fisher em anchors"` measures the speed, and the error on real descriptors. An edit to
    any file in this directory recompiles all kernels.
"""

from voc_fv.backend.cpu_kernels.feature_maps import center_and_append_squares, compute_centered_logs
from voc_fv.backend.cpu_kernels.patches import (
    apply_separable_filter,
    compute_orientation_planes,
    compute_patch_histograms,
    compute_projected_histograms,
    compute_root_moments,
    convert_to_polar,
    permute_rows_where_negative,
)
from voc_fv.backend.cpu_kernels.posteriors import PosteriorKernel
