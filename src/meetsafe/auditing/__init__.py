"""Measuring guards: runs, metrics, the audit and its report."""
