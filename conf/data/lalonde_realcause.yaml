name: lalonde_realcause
n: null # all rows
instance: null # 0 to 9; by default the seed selects the file
folder: null # a directory with the files; by default they are downloaded
