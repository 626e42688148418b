"""The decode service: it takes requests, asks for fills, and generates."""
