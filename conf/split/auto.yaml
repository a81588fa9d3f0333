# Cross-validate a table without a truth. Split anything else as `random` does.
folds: 5 # every row is scored by candidates that were fitted on the other folds
validation: null # a fraction here gives random splits for every table; null is 0.3 for data with a truth
n_test: 5000
test: 0.25
