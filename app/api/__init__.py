"""Conventions shared by the routes: dependencies, pagination and idempotency."""
