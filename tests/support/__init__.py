"""Fixtures and fakes that the tests share."""
