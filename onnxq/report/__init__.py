"""The commands' results. Each describes itself as a document, for the terminal and for the page."""
