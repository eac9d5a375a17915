//! The `efa` transport.
