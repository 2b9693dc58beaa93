"""The sections of `make gpu-check`. Each function yields the lines of a Markdown table."""
