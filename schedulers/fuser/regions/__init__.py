"""Finds a region: a reduction, with the ops around it that one kernel can run. It edits nothing."""
