//! A small inference engine for Llama-architecture models, on the CPU in f32.
//!
//! The model keeps no history of its own. Attention reads it from a [`KvStore`], so one process can
//! prefill a prompt and another, given the same keys and values, can decode from it. [`divided`] does
//! that, and is the only part that knows of the transceiver.

mod checkpoint;
mod config;
mod decode;
pub mod divided;
mod llama;
mod sampler;
mod store;
mod undivided;
mod weights;

pub use checkpoint::{Checkpoint, DEFAULT_MODEL};
pub use decode::{Completion, decode};
pub use llama::Llama;
pub use sampler::Sampler;
pub use store::{KvShape, KvStore, PlainStore};
pub use undivided::Undivided;
