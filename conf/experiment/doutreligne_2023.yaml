# @package _global_
# Doutreligne and Varoquaux (2023): which risk ranks outcome models best as overlap weakens? With the DR loss added.
# The paper's size: replicates=200 'model.grid.random_state=[0,1,2,3,4,5,6,7,8,9]'
replicates: 20

split:
  validation: 0.5
  n_test: 0 # their oracle uses the selection rows

sweep:
  data: [caussim]
  data.overlap: [0.25, 0.75, 1.25, 1.75, 2.25]
  learner: [t]
  model: [two_centres]
  first_stage: [light]
  metric: [r, dr, factual, factual_ipw, ipw, u]
  nuisance: [on_train_rows, oracle]

options:
  model:
    two_centres:
      name: kernel_ridge
      centres: 2
      length_scale: 0.25 # about their gamma of 1 on the raw covariates
      grid:
        alpha: [0.001, 0.01, 0.1, 1, 10, 100]
        random_state: [0, 1, 2, 3, 4]
  nuisance:
    on_train_rows: {outcome: stack, propensity: stack, protocol: train, clip: 1.0e-10}
