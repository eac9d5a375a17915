//! What goes wrong. Each failure must be prompt, name its cause, and leave nothing behind.

mod endings;
mod frozen;
mod killed;
mod refusals;
mod strangers;
mod tapped;
mod trust;
