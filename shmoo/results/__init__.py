"""The results table: storing it, finding it, and what it says."""
