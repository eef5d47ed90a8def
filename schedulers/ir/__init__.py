"""The fusion IR: a graph of pointwise nodes and reductions over tensors that broadcast together."""
