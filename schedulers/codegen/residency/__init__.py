"""The places where a block's tiles stay from one pass to the next."""
