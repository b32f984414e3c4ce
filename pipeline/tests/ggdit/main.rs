//! The library and the command, on the demo and on tiny random models.

mod batches;
mod changed_files;
mod command;
mod demo;
mod diagnosis;
mod discovery;
mod downloads;
mod editing;
mod enlarging;
mod experts;
mod families;
mod frames;
mod hub_client;
#[allow(dead_code, reason = "model-probe's own tests use the rest")]
#[path = "../../../model-probe/tests/probe/key_list.rs"]
mod key_lists;
mod library;
mod loras;
mod masks;
mod memory;
mod mock_hub;
mod model_folders;
mod outputs;
mod packings;
mod quantize;
mod records;
mod references;
mod refusals;
mod released;
mod released_store;
mod remote_headers;
mod requests;
mod resuming;
mod runtime;
mod sampling;
mod sources;
mod store;
mod support;
mod transparency;
mod vaes;
mod vision_tower;
