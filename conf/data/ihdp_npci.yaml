name: ihdp_npci
n: null # all rows
instance: null # 1 to 50; by default the seed selects the file
noise: null # the files' own; 0 for none
folder: null # a directory with the files; by default they are downloaded
