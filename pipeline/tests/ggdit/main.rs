//! The library and the command, on the demo and on tiny random models.

mod batches;
mod command;
mod demo;
mod discovery;
mod editing;
mod families;
#[allow(dead_code, reason = "model-probe's own tests use the rest")]
#[path = "../../../model-probe/tests/probe/key_list.rs"]
mod key_lists;
mod library;
mod memory;
mod mock_hub;
mod quantize;
mod refusals;
mod sources;
mod store;
mod support;
