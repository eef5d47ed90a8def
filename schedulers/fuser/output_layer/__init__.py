"""A matrix product and the loss after it, run in slabs of rows so that the logits never exist whole."""
