"""Where a tile lies in memory, and which results its columns belong to."""
