"""Counters, histograms and snapshots of them."""
