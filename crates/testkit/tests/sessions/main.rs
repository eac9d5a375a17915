//! Scripted runs of the simulator, each of which proves one thing about sessions.
//!
//! The simulator itself checks every byte that is read, written or reported as received.

mod checksums;
mod content;
mod flows;
mod healing;
mod leases;
mod operations;
mod peers;
mod release;
mod scene;
