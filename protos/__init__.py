"""The gRPC contracts, and the stubs that `scripts/stubs` generates from them."""
