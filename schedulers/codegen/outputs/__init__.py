"""The outputs that are smaller than the data: a value for each result, and second sums."""
