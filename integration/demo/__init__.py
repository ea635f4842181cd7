"""A small cohort of synthetic slides, for trying slidegrade without any data."""
