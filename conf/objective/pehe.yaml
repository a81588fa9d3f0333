name: pehe
