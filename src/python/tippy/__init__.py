"""Clients of tippy, an extension for PostgreSQL."""
