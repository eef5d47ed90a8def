"""Which regions to take: the candidates around each reduction, and whether they pay. It edits nothing."""
