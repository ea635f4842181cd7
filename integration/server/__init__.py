"""The headless server: a ledger of jobs, workers, scheduled sweeps, an HTTP API and pages."""
