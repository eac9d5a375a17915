//! What the targets share with each other, and with the program that makes their seeds.

pub mod greetings;
pub mod heap;
pub mod network;
pub mod rank;
pub mod script;
