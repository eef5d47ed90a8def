"""What runs in the workers of every benchmark. The parent imports none of it, and so needs no torch."""
