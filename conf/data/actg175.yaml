name: actg175
n: null # all rows
arm: others # all but the control, or zdv_ddi, zdv_ddc or ddi
control: zdv # or zdv_ddi, zdv_ddc or ddi
folder: null # a directory with the file; by default it is downloaded
