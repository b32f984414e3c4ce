//! Whole models on tiny fixtures: against diffusers, against dense weights, and across devices.

mod adapters;
mod autoencoders;
mod controlnet;
mod dialects;
mod edited;
mod editing;
mod encoder_dialects;
mod enlarging;
mod flux1;
mod flux2;
mod flux3;
mod folder;
mod frames;
mod gpus;
mod ideogram4;
mod imports;
#[allow(dead_code, reason = "model-probe's own tests use the rest")]
#[path = "../../../model-probe/tests/probe/key_list.rs"]
mod key_lists;
mod layering;
mod lora;
mod outliers;
mod pictures;
mod published;
mod quantized;
mod qwen_image21;
mod savers;
mod support;
mod unfit_inputs;
mod vision_tower;
mod wan;
