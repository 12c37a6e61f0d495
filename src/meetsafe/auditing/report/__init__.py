"""The result of an audit, as JSON, as a page and as text."""
