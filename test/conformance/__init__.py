"""Run PostgreSQL's own regression and isolation suites on tippy tables, beside heap."""
