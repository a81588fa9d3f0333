name: acic2016
n: null # all rows
instance: null # 1 to 10, or to 100 in the full set; by default the seed selects the file
noise: null # the files' own; 0 for none
folder: null # a directory with the full set; by default the ten shipped files
setting: null # 1 to 77, with data.folder
