//! The `ucx` transport.
