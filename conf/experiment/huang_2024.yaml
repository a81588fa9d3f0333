# @package _global_
# Huang et al. (2024): is DRM robust to hidden confounding, or does it only favor shrinkage? `zero` is added to the pool.
# The paper's size: replicates=100 data.hidden=0,0.1,0.5,0.9
replicates: 15

split:
  validation: 0.3
  test: 0.3

sweep:
  data: [huang]
  data.hidden: [0, 0.5, 0.9]
  learner: [u, s, projected_s, t, x, ipw, dr, r, ra, zero]
  model: [linear, forest, boosting]
  first_stage: [light]
  metric: [drm, dr, r, plugin_t, plugin_s, influence, matching, random]
  nuisance: [boosting]

nuisance:
  protocol: in_sample
  clip: 0.001

options:
  metric:
    drm: {margin: 5.2, center_outcome: false} # as their code widens the radius, and takes the raw outcome
