# Benchmark on a randomized trial: fit and select on a confounded subsample, and score on untouched test rows.
name: rct
test: 0.5 # the fraction of the rows that scores the candidates; the same rows for every seed
validation: 0.3 # the fraction of the subsample that metrics score
confounding: 1.0 # the logit slope of treatment per SD of the confounding score; 0 for none
confounders: null # covariate names; null selects the three that best predict the outcome outside the test rows
hidden: false # true removes the confounders from the covariates, and a list of names removes those
