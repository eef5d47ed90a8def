"""A slice of every architecture in timm, transformers and diffusers, through the torch.compile backend."""
