"""Run PostgreSQL and a memory node over real verbs: soft-RoCE, in an emulated machine with no network card."""
