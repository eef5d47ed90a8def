"""Time reductions with the ops around them, as models write them, against stock torch.compile."""
