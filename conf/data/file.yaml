name: file
path: null # a .csv, .tsv, .parquet, .xlsx or .dta file
n: null # all rows

treatment: ???
outcome: ???
covariates: ??? # names, with * and ? as wildcards
exclude: null # columns that the wildcards should not match
categorical: null # covariates whose numbers are labels
control: null # labels of the two arms, unless they are 0/1, true/false or yes/no
treated: null
propensity: null # a number or a column, if known by design
weight: null
cluster: null
effect: null # a column of true effects, which enables the oracle
predictions: null # columns of precomputed CATE predictions, which become the pool
drop_blank: false # drop rows with a missing value in any role except the covariates

# Needed only if an error message requests them.
blanks: null
sheet: null
header_row: null
separator: null
decimal: null
encoding: null
case_sensitive: null
