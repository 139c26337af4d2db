"""The experiments of the Learned SVT paper."""
