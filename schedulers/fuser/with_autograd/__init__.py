"""The stages on the graph that has both the forward and the backward, before autograd cuts it in two."""
