# Shuffle the rows, keeping clusters whole, and split them into test, validation and train.
validation: 0.3 # the fraction of the train and validation rows that metrics score
n_test: 5000 # a simulator's fresh test rows
test: 0.25 # the fraction of a fixed table with a truth that is kept for the oracle
