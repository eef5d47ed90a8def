"""A region as a fusion, the op that takes its place in the graph, and how that op is launched."""
