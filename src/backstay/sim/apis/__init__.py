"""The inference APIs: each reads its request and writes its reply, plain or streamed."""
