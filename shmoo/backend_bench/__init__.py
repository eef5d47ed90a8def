"""The benchmarks that set the torch.compile backend against stock torch.compile, on one runner."""
