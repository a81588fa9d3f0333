name: welfare
n: null # all rows
folder: null # a directory with the file; by default it is downloaded
