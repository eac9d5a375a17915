//! The `nccl` transport.
