# The tuned CPU kernels add their sources to _XLAC here.
