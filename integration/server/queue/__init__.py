"""The ledger: batches, jobs and the index of slides."""
