"""What runs inside the pool's processes. The parent imports only `footprint`, and so never loads torch."""
