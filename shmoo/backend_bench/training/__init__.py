"""Time a whole training step with the fuser, against stock torch.compile."""
