# The default study. An experiment, and then the command line, override its keys.
seed: 0
replicates: null # 10, or 1 if seed is a list or every scenario is cross-validated

sweep:
  data: [sleeping_pill]
  split: [auto]
  learner: [s, t, x, dr, r]
  model: [linear, forest, boosting]
  first_stage: [auto]
  metric: [dr, r, plugin_t, recommended]
  nuisance: [auto]
  rule: [best]
  objective: [pehe]
