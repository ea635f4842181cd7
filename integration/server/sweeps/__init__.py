"""Plans sweeps, and purges the results of deleted slides."""
