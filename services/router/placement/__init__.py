"""Where a request goes, and where its KV comes from. No connection is known here."""
