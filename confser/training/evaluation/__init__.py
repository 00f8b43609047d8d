"""Evaluators and their totals."""
