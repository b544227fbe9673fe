"""One function per command, each with a typed result."""
