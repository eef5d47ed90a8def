"""The regions of language models, as TRL, transformers and torchao spell them."""
