"""Both ends of a fill. protos/prefill.proto describes the exchange."""
