"""The timeouts of live video sources."""

OPEN_TIMEOUT_S = 5
READ_TIMEOUT_S = 2  # a source that sends no data for this long is reopened
